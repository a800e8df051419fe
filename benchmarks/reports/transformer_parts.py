"""The models and loops of the transformers in PyTorch."""

import copy
import tempfile
from functools import cache

import lightning
import numpy as np
import peft
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import tb_layerstats as ls
from benchmarks.reports.catalog import Run
from benchmarks.reports.torch_parts import mlp, update, watch
from benchmarks.reports.transformer_data import (
    END,
    PAD,
    SEP,
    START,
    VOCABULARY,
    dialogues,
    generate,
    shifted,
    topics,
    words,
)

WIDTH = 32
SIZES = {"hidden_size": WIDTH, "intermediate_size": 64, "num_attention_heads": 4}


def examples(*arrays, **named):
    """A list of tuples, or of dicts if the arrays have names."""
    if named:
        return [dict(zip(named, row, strict=True)) for row in examples(*named.values())]
    return list(zip(*map(torch.as_tensor, arrays), strict=True))


def loader(rows, shuffle=True):
    return DataLoader(rows, 32, shuffle=shuffle)


def predictor(model, *names):
    """Turns a model into a function from arrays to scores. `names` make the inputs keywords."""

    @torch.no_grad()
    def predict(*arrays):
        tensors = [torch.as_tensor(array) for array in arrays]
        model.eval()
        outputs = model(**dict(zip(names, tensors, strict=True))) if names else model(*tensors)
        return getattr(outputs, "logits", outputs).float().numpy()

    return predict


def cross_entropy(model, batch):
    scores = model(*batch[:-1])
    scores = getattr(scores, "logits", scores)
    return nn.functional.cross_entropy(scores.flatten(0, -2), batch[-1].flatten())


def own_loss(model, batch):
    return model(**batch).loss


def loop(run, model, rows, val_rows=(), loss=cross_entropy, rate=3e-3, epochs=5):
    """A plain loop, which validates after each epoch if it has the examples."""
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    with watch(run, model):
        for _ in range(epochs):
            model.train()
            for batch in loader(rows):
                update(loss(model, batch), optimizer)
            model.eval()
            with torch.no_grad():
                for batch in loader(val_rows, shuffle=False):
                    loss(model, batch)


def supervised(run, model, data, **options):
    loop(run, model, examples(data.x, data.y), examples(data.val_x, data.val_y), **options)
    return predictor(model)(data.val_x)


def trainer(run, model, rows, val_rows=None, rate=3e-3, epochs=5, **options):
    """Trains with the Trainer of Transformers."""
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            learning_rate=rate,
            num_train_epochs=epochs,
            per_device_train_batch_size=32,
            per_device_eval_batch_size=64,
            eval_strategy="epoch" if val_rows else "no",
            save_strategy="no",
            logging_steps=10,
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
            seed=run.seed,
            **options,
        )
        callbacks = [ls.transformers.LayerStats(run.log_dir)] if run.log_dir else []
        transformers.Trainer(
            model, arguments, train_dataset=rows, eval_dataset=val_rows, callbacks=callbacks
        ).train()


def lightning_fit(run, model, rows, val_rows, loss=cross_entropy, rate=3e-3, epochs=5):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return loss(self.model, batch)

        def validation_step(self, batch):
            self.log("val_loss", loss(self.model, batch))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), rate)

    lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ls.lightning.LayerStats(run.log_dir)] if run.log_dir else [],
    ).fit(Module(), loader(rows), loader(val_rows, shuffle=False))


def bert_config(**options):
    return transformers.BertConfig(
        **{"vocab_size": VOCABULARY, "num_hidden_layers": 2, **SIZES, **options},
        max_position_embeddings=64,
    )


def conversations(prompts, answers):
    """The columns for a causal model, with the answers alone as labels."""
    tokens = np.hstack([prompts, answers])
    labels = np.where(tokens == PAD, -100, tokens)
    labels[:, : prompts.shape[1]] = -100
    return {"input_ids": tokens, "attention_mask": (tokens != PAD).astype(int), "labels": labels}


@cache
def _llama():
    with torch.random.fork_rng():
        torch.manual_seed(100)
        tokens = {"pad_token_id": PAD, "bos_token_id": START, "eos_token_id": END}
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY, num_hidden_layers=1, use_cache=False, **tokens, **SIZES
        )
        model, data = transformers.LlamaForCausalLM(config), dialogues(100, language=1)
        rows = examples(**conversations(data.x, data.y))
        loop(Run(100, None), model, rows, loss=own_loss, epochs=5)
    model.zero_grad()
    return model


def pretrained_llama():
    """It has learned another language, out of the product's sight."""
    return copy.deepcopy(_llama())


def with_lora(model):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"
    )
    return peft.get_peft_model(model, config)


def answer_error(model, data):
    """The share of generated answers that are wrong or do not end where they should."""
    found = generate(predictor(model), data.val_x, data.val_y.shape[1])
    return ((found != data.val_y) & (data.val_y != PAD)).any(1).mean()


class Embed(nn.Module):
    """Embeds tokens, or vectors of `features`, and adds learned positions."""

    def __init__(self, features=None):
        super().__init__()
        self.values = nn.Linear(features, WIDTH) if features else nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(16, WIDTH)

    def forward(self, x):
        return self.values(x) + self.positions(torch.arange(x.shape[1]))


def encoder(layers=2):
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 64, 0.0, batch_first=True)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)


@cache
def _bert_weights():
    with torch.random.fork_rng():
        torch.manual_seed(100)
        model = transformers.BertForSequenceClassification(bert_config(num_labels=8))
        data = topics(100)
        loop(Run(100, None), model, examples(data.x, data.y), epochs=3)
    return model.bert.state_dict()


def pretrained_bert(classes=8):
    """A new head on a body that was trained out of the product's sight."""
    model = transformers.BertForSequenceClassification(bert_config(num_labels=classes))
    model.bert.load_state_dict(_bert_weights())
    return model


def aspect_pairs(seed, classes):
    """Examples of a sentence and an aspect: tokens, segments, mask, and the sentence's class."""
    data, parts = topics(seed, classes), []
    for text, y in (data.x, data.y), (data.val_x, data.val_y):
        tail = np.tile([SEP, 0, SEP, PAD], (len(text), 1))
        tail[:, 1] = words(np.random.default_rng(seed), len(text))
        tokens, segments = np.hstack([text, tail]), np.zeros((len(text), 14), int)
        segments[:, 11:13] = 1
        parts.append((tokens, segments, (tokens != PAD).astype(int), y))
    return parts


def teacher_forced(data):
    """Training and validation examples of a source, the decoder's input, and the target."""
    return [examples(x, shifted(y), y) for x, y in (data[:2], data[2:])]


def causal(length):
    """True where attention is forbidden."""
    return torch.ones(length, length, dtype=torch.bool).triu(1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def heads(self, x):
        return x.unflatten(-1, (4, -1)).transpose(1, 2)

    def weights(self, scores, hidden):
        return (scores if hidden is None else scores.masked_fill(hidden, -1e9)).softmax(-1)

    def forward(self, x, memory, hidden=None):
        query, key = self.heads(self.query(x)), self.heads(self.key(memory))
        weights = self.weights(query @ key.mT / key.shape[-1] ** 0.5, hidden)
        return self.out((weights @ self.heads(self.value(memory))).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, attention, cross=False):
        super().__init__()
        self.attention, self.cross = attention(), attention() if cross else None
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2 + cross))
        self.mlp = mlp(WIDTH, 64, WIDTH)

    def forward(self, x, hidden=None, memory=None, hidden_memory=None):
        x = self.norms[0](x + self.attention(x, x, hidden))
        if self.cross:
            x = self.norms[2](x + self.cross(x, memory, hidden_memory))
        return self.norms[1](x + self.mlp(x))


class Translator(nn.Module):
    def __init__(self, attention=Attention, features=None):
        super().__init__()
        self.source, self.target = Embed(features), Embed()
        self.encoder, self.decoder = Block(attention), Block(attention, cross=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def masks(self, source):
        """What is hidden from the encoder's queries, and from the decoder's."""
        return None, None

    def forward(self, source, prefix):
        hidden, hidden_memory = self.masks(source)
        memory = self.encoder(self.source(source), hidden)
        x = self.decoder(self.target(prefix), causal(prefix.shape[1]), memory, hidden_memory)
        return self.head(x)
