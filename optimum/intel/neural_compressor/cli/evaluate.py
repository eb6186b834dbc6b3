"""`optimum-cli inc evaluate`"""

import json
from argparse import Namespace
from dataclasses import asdict

from ..evaluation.divergence import measure_divergence
from ..text.tokenizer import check_vocabulary, find_tokenizer
from ..text.windows import token_windows
from ..text.written import SCORING_SEED, write_windows
from .models import check_reference, language_model_class, load_language_model, within_context


def run(args: Namespace) -> None:
    if args.num_samples < 1 or args.seq_len < 2:
        raise ValueError("--num-samples must be at least 1, and --seq-len at least 2.")
    if args.dataset is None and args.dataset_column is not None:
        raise ValueError("--dataset-column would have no effect without --dataset.")
    language_model_class(args.model)
    check_reference(args.reference, args.model)
    tokenizer = find_tokenizer(args.reference)
    model = load_language_model(args.model)
    length = within_context(args.seq_len, model)
    if args.dataset is not None:
        windows = token_windows(args.dataset, tokenizer, args.num_samples, length, column=args.dataset_column)
        check_vocabulary(windows, model)
    reference = load_language_model(args.reference)
    if args.dataset is None:
        windows = write_windows(reference, tokenizer, args.num_samples, length, SCORING_SEED, "compare on")
    result = measure_divergence(model, reference, windows)
    if args.json:
        print(json.dumps(asdict(result), indent=2))
    else:
        print(f"On {args.dataset or 'text that the reference wrote'}: {result}.")
