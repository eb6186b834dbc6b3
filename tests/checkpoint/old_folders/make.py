"""Makes the folders beside this file, each with some inputs and the outputs that the old stack gave for them.

Run it without optimum-inc, with optimum-intel 1.27.0, neural-compressor 3.4.1, transformers 4.45.2, torch 2.6.0 and
peft 0.13.2.
"""

import tempfile
from pathlib import Path

import torch
import transformers as hf
from datasets import Dataset
from neural_compressor import PostTrainingQuantConfig, QuantizationAwareTrainingConfig
from safetensors.torch import save_file

from optimum.intel import INCQuantizer, INCTrainer

SIZES = {"vocab_size": 48, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT = hf.BertConfig(**SIZES, intermediate_size=48, max_position_embeddings=16, num_labels=3)
DISTILBERT = hf.DistilBertConfig(**SIZES, hidden_dim=48, max_position_embeddings=16, num_labels=3)
GPT2 = hf.GPT2Config(**SIZES, n_inner=48, n_positions=16, bos_token_id=1, eos_token_id=2)
T5 = hf.T5Config(vocab_size=48, d_model=32, d_ff=48, d_kv=16, num_heads=2, num_layers=1, decoder_start_token_id=0)
SMOOTH = {"smooth_quant": True, "smooth_quant_args": {"alpha": 0.5}}
FOLDERS = {
    "bert_dynamic": (hf.AutoModelForSequenceClassification, BERT, PostTrainingQuantConfig(approach="dynamic")),
    "bert_static": (hf.AutoModelForMaskedLM, BERT, PostTrainingQuantConfig()),
    "distilbert_smooth": (hf.AutoModelForSequenceClassification, DISTILBERT, PostTrainingQuantConfig(recipes=SMOOTH)),
    "distilbert_trained": (hf.AutoModelForSequenceClassification, DISTILBERT, QuantizationAwareTrainingConfig()),
    "gpt2_static": (hf.AutoModelForCausalLM, GPT2, PostTrainingQuantConfig()),
    "t5_dynamic": (hf.AutoModelForSeq2SeqLM, T5, PostTrainingQuantConfig(approach="dynamic")),
}


def inputs(model, rows):
    ids = torch.randint(3, 48, (rows, 8))
    decoder = {"decoder_input_ids": ids.clone()} if model.config.is_encoder_decoder else {}
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | decoder


for name, (auto_class, config, quantization) in FOLDERS.items():
    torch.manual_seed(0)
    folder, model = Path(__file__).with_name(name), auto_class.from_config(config).eval()
    for key, parameter in model.named_parameters():
        if key.endswith("bias") or parameter.dim() > 1:
            parameter.data.normal_(std=0.15)
    dataset = Dataset.from_dict(inputs(model, 48))
    if isinstance(quantization, PostTrainingQuantConfig):
        quantizer = INCQuantizer.from_pretrained(model, task="any")  # It would refuse T5's own task.
        quantizer.quantize(quantization, folder, calibration_dataset=dataset)
        model = quantizer._quantized_model
    else:
        with tempfile.TemporaryDirectory() as scratch:
            arguments = hf.TrainingArguments(scratch, do_train=True, report_to=[], use_cpu=True, save_strategy="no")
            dataset = dataset.add_column("labels", [0, 1, 2] * 16)
            trainer = INCTrainer(model, arguments, train_dataset=dataset, quantization_config=quantization)
            trainer.train()
        trainer.save_model(folder)
        (folder / "training_args.bin").unlink()
        model = trainer.model.eval()
    given = inputs(model, 3)
    save_file(given | {"logits": model(**given)["logits"].detach()}, folder / "expected.safetensors")
