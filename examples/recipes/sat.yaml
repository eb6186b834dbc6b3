# Sparsity-aware training: a model that was pruned in pre-training keeps its zeros, learns from a teacher, and ends as int8.
#   optimum-cli inc train examples/recipes/sat.yaml
model_name_or_path: Intel/distilbert-base-uncased-sparse-90-unstructured-pruneofa
output_dir: distilbert-sst2-sparse-int8

# For data of your own, give train_file and validation_file.
task_name: sst2
pad_to_max_length: false

sat: true
teacher_model_name_or_path: distilbert/distilbert-base-uncased-finetuned-sst-2-english

learning_rate: 1.2e-5
num_train_epochs: 6
per_device_train_batch_size: 32
train_sampling_strategy: group_by_length
save_total_limit: 1
