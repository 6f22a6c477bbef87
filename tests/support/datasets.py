"""Small datasets, and tiny checkpoints that have a tokenizer or a processor."""

import csv
import json
import random
import shutil
import string
import subprocess
import sys

import numpy as np

WORDS = [first + second for first in string.ascii_lowercase[:10] for second in string.ascii_lowercase[:10]]
SPECIAL_TOKENS = ["[UNK]", "[PAD]", "[SEP]", "[CLS]", "[MASK]"]


def make_texts(count, seed=0, max_words=30):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(3, max_words))) for _ in range(count)]


def write_table(path, **columns):
    with path.open("w", newline="") as stream:
        csv.writer(stream).writerows([list(columns), *zip(*columns.values())])
    return str(path)


def copy_with_tokenizer(source, directory, **settings):
    import transformers

    shutil.copytree(source, directory)
    vocabulary = {token: index for index, token in enumerate([*SPECIAL_TOKENS, *WORDS])}
    transformers.BertTokenizer(vocab=vocabulary, **settings).save_pretrained(directory)
    return str(directory)


def copy_with_processor(source, directory, **settings):
    shutil.copytree(source, directory)
    (directory / "preprocessor_config.json").write_text(json.dumps(settings))
    return str(directory)


def write_images(directory, labels):
    from PIL import Image

    rng, files = np.random.default_rng(0), []
    for index, label in enumerate(labels):
        files.append(directory / label / f"{index}.{'PNG' if index % 2 else 'jpg'}")
        files[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (4, 5, 3), np.uint8)).resize((40 + index, 50)).save(files[-1])
    return sorted(files)


def write_sounds(directory, count, rate=16_000):
    import soundfile

    directory.mkdir()
    rng, files = np.random.default_rng(0), [directory / f"{index}.wav" for index in range(count)]
    for index, file in enumerate(files):
        soundfile.write(file, rng.normal(0, 0.1, rate // 50 + 40 * index), rate)
    return files


def run_transformers(directory, model_class, *columns, **options):
    """Return the transformers model's outputs for each row of `columns`, at batch size 1."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = getattr(transformers, model_class).from_pretrained(directory)
    with torch.no_grad():
        return [model(**tokenizer(*row, return_tensors="pt", **options)) for row in zip(*columns)]


def run_bundle(bundle, *arguments, **options):
    """Run predict.py from another directory, with imports of this project blocked. Return its JSON rows."""
    import_blocker = "import runpy, sys; sys.modules.update(benchmark=None, exporters=None); del sys.argv[0]; "
    command = [sys.executable, "-c", import_blocker + "runpy.run_path(sys.argv[0], run_name='__main__')"]
    command += [bundle / "predict.py", "--json", *map(str, arguments)]
    process = subprocess.run(command, cwd=bundle.anchor, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]
