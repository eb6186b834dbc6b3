# Trains a student of a third the size from DistilBERT's logits, for int8. Both have BERT's vocabulary.
#   optimum-cli inc train examples/recipes/distillation_with_qat.yaml
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
output_dir: minilm-sst2-int8

# For data of your own, give train_file and validation_file.
task_name: sst2
max_train_samples: 16000
pad_to_max_length: false

distillation: true
teacher_model_name_or_path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
temperature: 2
loss_weights: [0.2, 0.8]

quantization: true
quantization_approach: QuantizationAwareTraining

learning_rate: 1e-4
warmup_steps: 20
num_train_epochs: 2
per_device_train_batch_size: 32
train_sampling_strategy: group_by_length
save_total_limit: 1
