"""The native path of encoders such as BERT and ViT."""
