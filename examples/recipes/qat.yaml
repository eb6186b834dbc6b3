# Fine-tunes a sentiment classifier for int8.
#   optimum-cli inc train examples/recipes/qat.yaml
model_name_or_path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
output_dir: distilbert-sst2-int8

# For data of your own, give train_file and validation_file.
task_name: sst2
max_train_samples: 3200
pad_to_max_length: false

quantization: true
quantization_approach: QuantizationAwareTraining
perf_tol: 0.01

learning_rate: 5e-6
num_train_epochs: 1
per_device_train_batch_size: 32
train_sampling_strategy: group_by_length
save_total_limit: 1
