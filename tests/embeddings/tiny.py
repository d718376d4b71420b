"""A tiny random sentence-transformers model, written without importing the library."""

import json
import shutil
import string

import torch
from safetensors.torch import save_file

LIMIT = 32
"""Tokens that it reads. Each letter of a text is a token, and two more enclose them."""

DIMENSIONS = 16


def embedding_model(folder):
    """One layer of BERT, mean pooling and normalisation, in the layout of all-MiniLM-L6-v2."""
    letters = string.ascii_lowercase
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    sizes = {"hidden_size": DIMENSIONS, "intermediate_size": DIMENSIONS, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "vocab_size": len(words), "max_position_embeddings": 2 * LIMIT}
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    files = {
        "config.json": {"model_type": "bert", "architectures": ["BertModel"]} | sizes,
        "tokenizer_config.json": {"tokenizer_class": "BertTokenizer"},
        "sentence_bert_config.json": {"max_seq_length": LIMIT},
        "1_Pooling/config.json": {"word_embedding_dimension": DIMENSIONS, "pooling_mode_mean_tokens": True},
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(modules)
        ],
    }
    (folder / "1_Pooling").mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "vocab.txt").write_text("\n".join(words))
    save_file(_weights(len(words)), folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _weights(vocab_size):
    generator, layer = torch.Generator().manual_seed(0), "encoder.layer.0"
    tables = {"word": vocab_size, "position": 2 * LIMIT, "token_type": 2}
    linears = [f"{layer}.attention.self.{name}" for name in ("query", "key", "value")]
    linears += [f"{layer}.{name}.dense" for name in ("attention.output", "intermediate", "output")] + ["pooler.dense"]
    norms = [f"{name}.LayerNorm" for name in ("embeddings", f"{layer}.attention.output", f"{layer}.output")]
    rows = {f"embeddings.{name}_embeddings": count for name, count in tables.items()}
    rows |= dict.fromkeys(linears, DIMENSIONS)
    tensors = {f"{name}.weight": torch.randn(n, DIMENSIONS, generator=generator) / 4 for name, n in rows.items()}
    tensors |= {f"{name}.weight": torch.ones(DIMENSIONS) for name in norms}
    return tensors | {f"{name}.bias": torch.zeros(DIMENSIONS) for name in linears + norms}


def cross_encoder(folder, labels=1):
    """The same BERT as a classifier, in the layout of ms-marco-MiniLM-L6-v2, which asks for raw logits."""
    embedding_model(folder)
    shutil.rmtree(folder / "1_Pooling")
    for name in ("modules.json", "sentence_bert_config.json"):
        (folder / name).unlink()
    config = json.loads((folder / "config.json").read_text()) | {
        "architectures": ["BertForSequenceClassification"],
        "id2label": {str(label): f"LABEL_{label}" for label in range(labels)},
        "sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity",
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "BertTokenizer", "model_max_length": LIMIT})
    )
    head = torch.randn(labels, DIMENSIONS, generator=torch.Generator().manual_seed(1))
    weights = {f"bert.{name}": tensor for name, tensor in _weights(config["vocab_size"]).items()}
    weights |= {"classifier.weight": head, "classifier.bias": torch.zeros(labels)}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
