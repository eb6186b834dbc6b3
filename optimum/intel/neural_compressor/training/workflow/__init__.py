"""The parts of `optimum-cli inc train`: labelled text, classifiers, and their scores."""
