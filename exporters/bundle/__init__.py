"""The engine-independent files of a bundle: the tokenizer or processor, the settings, and predict.py."""
