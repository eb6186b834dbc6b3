"""A model and a tokenizer that need `trust_remote_code`."""

from tests.damage import change_json

FILES = {
    "own_config.py": "import transformers\nclass OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n",
    "own_model.py": (
        "import transformers\nfrom .own_config import OwnConfig\n"
        "class OwnModel(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    ),
    "own_tokenizer.py": "import transformers\nclass OwnSplitter(transformers.PreTrainedTokenizerFast):\n    pass\n",
}


def add_own_code(folder):
    """To a saved Llama."""
    for name, code in FILES.items():
        (folder / name).write_text(code)
    classes = {"AutoConfig": "own_config.OwnConfig", "AutoModelForCausalLM": "own_model.OwnModel"}
    model = {"model_type": "own", "architectures": ["OwnModel"], "auto_map": classes}
    tokenizer = {"tokenizer_class": "OwnSplitter", "auto_map": {"AutoTokenizer": [None, "own_tokenizer.OwnSplitter"]}}
    change_json(folder / "config.json", lambda config: config.update(model))
    change_json(folder / "tokenizer_config.json", lambda config: config.update(tokenizer))
    return folder
