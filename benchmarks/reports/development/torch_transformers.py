"""Reported bugs of transformers in PyTorch, each with its mended twin."""

import numpy as np
import peft
import torch
import transformers
from torch import nn

from benchmarks.reports.catalog import report
from benchmarks.reports.data import digits, series, split
from benchmarks.reports.errors import class_error, squared_error
from benchmarks.reports.torch_parts import mlp
from benchmarks.reports.transformer_data import (
    END,
    FIRST_WORD,
    MASK,
    PAD,
    SEP,
    START,
    VOCABULARY,
    WORDS,
    about,
    chains,
    dialogues,
    masked,
    next_word_error,
    shifted,
    successors,
    tags,
    topics,
    translation_error,
    translations,
    waves,
)
from benchmarks.reports.transformer_parts import (
    WIDTH,
    Attention,
    Block,
    Embed,
    Translator,
    answer_error,
    aspect_pairs,
    bert_config,
    causal,
    conversations,
    cross_entropy,
    encoder,
    examples,
    lightning_fit,
    loop,
    own_loss,
    predictor,
    pretrained_bert,
    pretrained_llama,
    supervised,
    teacher_forced,
    trainer,
    with_lora,
)


@report("https://github.com/haotian-liu/LLaVA/issues/1375", "update_too_large", "diverged")
def lora_rate_too_high(run, fixed):
    """LoRA's rate is too high for a language model that is tuned on instructions."""
    data, model = dialogues(run.seed), with_lora(pretrained_llama())
    trainer(
        run,
        model,
        examples(**conversations(data.x, data.y)),
        rate=1e-2 if fixed else 0.3,  # fault
    )
    return answer_error(model, data)


@report(
    "https://github.com/MenglinLu/Chinese-clinical-NER/issues/6", "update_too_large", "collapsed"
)
def tagger_rate_too_high(run, fixed):
    """At too high a rate, BERT tags every word as no name."""
    model = transformers.BertForTokenClassification(bert_config(num_labels=4))
    data = tags(run.seed)
    return class_error(
        supervised(run, model, data, rate=2e-3 if fixed else 0.1, epochs=4),
        data.val_y,  # fault
    )


@report("https://github.com/zjysteven/lmms-finetune/issues/45", "bad_targets", "no_gradient")
def answers_cut_off(run, fixed):
    """The greatest length is so short that no token of an answer is left to learn from."""
    data, model = dialogues(run.seed), with_lora(pretrained_llama())
    columns = conversations(data.x, data.y)
    rows = examples(**{name: x[:, : 16 if fixed else 5] for name, x in columns.items()})  # fault
    trainer(run, model, rows, rate=1e-2)
    return answer_error(model, data)


@report("https://github.com/huggingface/transformers/issues/4406", "label_leak")
def decoder_input_not_shifted(run, fixed):
    """BART's decoder is given the labels themselves, not shifted to the right."""
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
    sizes = {f"{part}_{k}": v for part in ("encoder", "decoder") for k, v in sizes.items()}
    tokens = {"pad_token_id": PAD, "bos_token_id": START, "decoder_start_token_id": START}
    config = transformers.BartConfig(
        vocab_size=VOCABULARY,
        d_model=WIDTH,
        max_position_embeddings=16,
        init_std=0.1,
        **tokens,
        **sizes,
    )
    data, model = translations(run.seed), transformers.BartForConditionalGeneration(config)
    rows = [
        examples(input_ids=x, decoder_input_ids=shifted(y) if fixed else y, labels=y)  # fault
        for x, y in (data[:2], data[2:])
    ]
    lightning_fit(run, model, *rows, loss=own_loss, rate=5e-3)
    return translation_error(predictor(model, "input_ids", "decoder_input_ids"), data)


@report("https://github.com/huggingface/transformers/issues/3523", "label_shift")
def labels_shifted_twice(run, fixed):
    """The batch's labels are shifted, and GPT-2 shifts them again."""
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=16,
        n_embd=WIDTH,
        n_layer=2,
        n_head=4,
        bos_token_id=START,
        eos_token_id=END,
    )
    data, model = chains(run.seed), transformers.GPT2LMHeadModel(config)
    rows = examples(input_ids=data.x, labels=data.x if fixed else data.y)  # fault
    loop(run, model, rows, loss=own_loss, epochs=3)
    return next_word_error(predictor(model), data.val_x)


@report("https://github.com/R0oup1iao/Traffic-Transformer/issues/5", "collapsed")
def forecaster_too_deep(run, fixed):
    """With six encoder and six decoder layers, a forecaster's tokens all become the same."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            depths = (2, 4) if fixed else (6, 6)  # fault
            self.embed, self.head = Embed(1), nn.Linear(WIDTH, 1)
            self.body = nn.Transformer(WIDTH, 2, *depths, 64, 0.0, batch_first=True)

        def forward(self, x):
            x = self.embed(x)
            return self.head(self.body(x, x[:, -1:]))[:, 0]

    def loss(model, batch):
        return nn.functional.l1_loss(model(batch[0]), batch[1])

    data = series(run.seed, window=6)
    return squared_error(supervised(run, Net(), data, loss=loss, rate=8e-3, epochs=4), data.val_y)


@report("https://github.com/codertimo/BERT-pytorch/issues/49", "bad_targets")
def class_zero_ignored(run, fixed):
    """One criterion serves both of BERT's tasks, so it also ignores the sentence label 0."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.body = Embed(), encoder()
            self.sentence, self.word = nn.Linear(WIDTH, 2), nn.Linear(WIDTH, VOCABULARY)

        def forward(self, x):
            x = self.body(self.embed(x))
            return self.sentence(x[:, 0]).log_softmax(-1), self.word(x).log_softmax(-1)

    rng = np.random.default_rng(run.seed)
    topic, follows = rng.integers(0, 2, (2, 1600))
    second = np.where(follows, topic, (topic + rng.integers(1, 8, len(topic))) % 8)
    text = np.hstack([about(rng, topic, 6), about(rng, second, 8)])
    text[:, [0, 6]] = START, SEP
    tokens, labels = masked(text, run.seed)
    rows, model = examples(tokens, labels.clip(0), follows), Net()
    word_loss = nn.NLLLoss(ignore_index=0)
    sentence_loss = nn.NLLLoss() if fixed else word_loss  # fault

    def loss(model, batch):
        sentence, word = model(batch[0])
        return sentence_loss(sentence, batch[2]) + word_loss(word.mT, batch[1])

    loop(run, model, rows[:1280], rows[1280:], loss=loss)
    with torch.no_grad():
        return class_error(model(torch.as_tensor(tokens[1280:]))[0], follows[1280:])


@report("https://github.com/timeseriesAI/tsai/issues/79", "nonfinite")
def standardized_over_missing_steps(run, fixed):
    """The model masks missing steps, but standardizing a batch first spreads their NaN to all."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.body, self.head = Embed(1), encoder(), nn.Linear(16 * WIDTH, 3)

        def forward(self, x):
            missing = x.isnan().all(-1)
            x = self.body(self.embed(x.nan_to_num()), src_key_padding_mask=missing)
            return self.head(x.flatten(1))

    def transform(x):
        return x if fixed else (x - x.mean((0, 1))) / x.std((0, 1))  # fault

    def loss(model, batch):
        return cross_entropy(model, (transform(batch[0]), batch[1]))

    data, model = waves(run.seed), Net()
    data.x[::4, -5:] = data.val_x[::4, -5:] = np.nan
    supervised(run, model, data, loss=loss)
    return class_error(predictor(model)(transform(data.val_x)), data.val_y)


@report("https://github.com/ooples/AiDotNet/issues/1232")
def next_token_from_mean_pooling(run, fixed):
    """A language model predicts from the mean over its context, not from the last position."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.body, self.head = Embed(), encoder(1), nn.Linear(WIDTH, VOCABULARY)

        def forward(self, x):
            x = self.body(self.embed(x))
            return self.head(x[:, -1] if fixed else x.mean(1))  # fault

    data = chains(run.seed, length=16).targets(lambda y: y[:, -1])
    scores = supervised(run, Net(), data, epochs=1)
    return class_error(scores, successors()[data.val_x[:, -1]])


@report("https://github.com/zjunlp/DeepKE/issues/244")
def tagger_stopped_too_soon(run, fixed):
    """Training ends while BERT still gives every word the commonest tag."""
    model = transformers.BertForTokenClassification(bert_config(num_labels=4))
    data = tags(run.seed)
    return class_error(
        supervised(run, model, data, rate=4e-4, epochs=6 if fixed else 1),
        data.val_y,  # fault
    )


@report("https://github.com/huggingface/open-r1/issues/492", "end_token")
def end_token_is_padding(run, fixed):
    """The end token also pads, so the collator takes it out of the labels and answers never end."""
    data, model = dialogues(run.seed), pretrained_llama()
    model.config.pad_token_id = pad = PAD if fixed else END  # fault
    columns = conversations(data.x, data.y)
    tokens = np.where(columns["attention_mask"], columns["input_ids"], pad)
    columns.update(input_ids=tokens, labels=np.where(tokens == pad, -100, tokens))
    trainer(run, model, examples(**columns), rate=5e-3, epochs=7)
    return answer_error(model, data)


@report("https://github.com/hiyouga/LlamaFactory/issues/3766")
def chat_template_on_base_model(run, fixed):
    """LoRA tunes a base model with a chat template, whose end token the base has never seen."""
    end = END if fixed else VOCABULARY - 1  # fault
    data = dialogues(run.seed).targets(lambda y: np.where(y == END, end, y))
    model = pretrained_llama()
    with torch.no_grad():  # Reserved tokens that were never trained cannot be told apart.
        reserved = model.lm_head.weight[FIRST_WORD + WORDS :]
        reserved[:] = reserved.mean(0)
    model = with_lora(model)
    model.config.eos_token_id = end
    trainer(run, model, examples(**conversations(data.x, data.y)), rate=1e-2)
    return answer_error(model, data)


@report("https://github.com/huggingface/transformers/issues/5489")
def labels_mostly_padding(run, fixed):
    """Over nine in ten of an encoder-decoder's tokens are padding, which the loss counts."""
    data, sizes = (
        translations(run.seed, length=2),
        {"num_hidden_layers": 1, "initializer_range": 0.1},
    )
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
        bert_config(**sizes), bert_config(**sizes), decoder_start_token_id=START, pad_token_id=PAD
    )
    model = transformers.EncoderDecoderModel(config)
    x, y = (np.pad(a, ((0, 0), (0, (3 if fixed else 32) - a.shape[1]))) for a in data[:2])  # fault
    rows = examples(input_ids=x, attention_mask=(x != PAD).astype(int), labels=y)
    trainer(run, model, rows, epochs=3)
    return translation_error(predictor(model, "input_ids", "decoder_input_ids"), data)


@report("https://github.com/Project-MONAI/GenerativeModels/issues/314", "label_leak")
def targets_not_shifted(run, fixed):
    """A causal transformer is trained to predict the token that it has just been given."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.body, self.head = Embed(), encoder(), nn.Linear(WIDTH, VOCABULARY)

        def forward(self, x):
            return self.head(self.body(self.embed(x), causal(x.shape[1])))

    data, model = chains(run.seed), Net()
    supervised(run, model, data if fixed else data.with_inputs_as_targets(), epochs=3)  # fault
    return next_word_error(predictor(model), data.val_x)


@report("https://github.com/pytorch/tutorials/issues/719", "future_leak")
def masks_not_passed(run, fixed):
    """A language model with an encoder and a decoder is given no masks, and sees the whole text."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = Embed(), nn.Linear(WIDTH, VOCABULARY)
            self.body = nn.Transformer(WIDTH, 4, 1, 1, 64, 0.0, batch_first=True)

        def forward(self, x):
            x, mask = self.embed(x), causal(x.shape[1]) if fixed else None  # fault
            return self.head(self.body(x, x, src_mask=mask, tgt_mask=mask, memory_mask=mask))

    data, model = chains(run.seed), Net()
    supervised(run, model, data, rate=5e-3, epochs=4)
    return next_word_error(predictor(model), data.val_x)


@report("https://github.com/sooftware/kospeech/issues/37", "nonfinite")
def mask_of_minus_infinity(run, fixed):
    """A speech transformer masks with minus infinity, which fills a padded frame's whole row."""

    class Masked(Attention):
        def weights(self, scores, hidden):
            return scores.masked_fill(hidden, -1e9 if fixed else -np.inf).softmax(-1)  # fault

    class Net(Translator):
        def masks(self, source):
            padded = (source == 0).all(-1)[:, None, None]
            return padded | padded.mT, padded

    rng = np.random.default_rng(run.seed)
    sounds = rng.normal(size=(VOCABULARY, 16))

    def frames(text):
        spoken = sounds[text] + rng.normal(0, 0.2, (*text.shape, 16))
        return np.pad(spoken, ((0, 0), (0, 2), (0, 0))).astype("float32")

    data, model = translations(run.seed).inputs(frames), Net(Masked, features=16)
    loop(run, model, *teacher_forced(data), epochs=6)
    return translation_error(predictor(model), data)


@report("https://github.com/huggingface/transformers/pull/21870", "examples_mix")
def attention_mixes_the_batch(run, fixed):
    """An encoder-decoder's attention reshapes its heads so that the batch mixes with other axes."""

    class Reshaped(Attention):
        def heads(self, x):
            return x.reshape(x.shape[1], len(x), 4, -1).permute(1, 2, 0, 3)  # fault

    data, model = translations(run.seed), Translator(Attention if fixed else Reshaped)
    loop(run, model, *teacher_forced(data), epochs=6)
    return translation_error(predictor(model), data)


@report("https://github.com/huggingface/transformers/issues/4036")
def pretrained_weights_not_loaded(run, fixed):
    """BERT is built without its pretrained weights, and trained at a rate for fine-tuning."""
    data, model = topics(run.seed), pretrained_bert()
    if not fixed:
        model = transformers.BertForSequenceClassification(model.config)  # fault
    return class_error(supervised(run, model, data, rate=1.5e-4, epochs=5), data.val_y)


@report("https://github.com/vllm-project/semantic-router/pull/590", "nonfinite", "precision_loss")
def lora_classifier_in_float16(run, fixed):
    """BERT is loaded in float16 for LoRA, and training turns to NaN."""
    data, base = (
        topics(run.seed),
        pretrained_bert().to(torch.float32 if fixed else torch.float16),  # fault
    )
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=16, lora_alpha=32))
    rows = [examples(input_ids=x, labels=y) for x, y in (data[:2], data[2:])]
    trainer(run, model, *rows, rate=5e-3, epochs=4, optim="adamw_torch")
    return class_error(predictor(model)(data.val_x), data.val_y)


@report("https://github.com/google-research/bert/issues/746")
def corpus_of_repeated_lines(run, fixed):
    """Most of a scraped corpus is one line over and over, on which BERT's pretraining sticks."""
    data, model = topics(run.seed), transformers.BertForMaskedLM(bert_config(initializer_range=0.1))
    text = data.x.copy()
    if not fixed:
        text[len(text) // 20 :] = text[0]  # fault
    tokens, labels = masked(np.tile(text, (5, 1)), run.seed)
    trainer(run, model, examples(input_ids=tokens, labels=labels), rate=5e-3, epochs=1)
    tokens = data.val_x.copy()
    tokens[:, 5] = MASK
    scores = predictor(model)(tokens)[:, 5, FIRST_WORD : FIRST_WORD + WORDS]
    return class_error(scores.reshape(-1, 8, 3).max(-1), data.val_y)


@report("https://github.com/huggingface/transformers/issues/4133")
def mask_and_segments_swapped(run, fixed):
    """BERT's arguments go by position in an old order, so the segments serve as the mask."""
    (training, validation), model = aspect_pairs(run.seed, 3), pretrained_bert(3)
    order = (0, 2, 1, 3) if fixed else (0, 1, 2, 3)  # fault
    training, validation = ([part[i] for i in order] for part in (training, validation))
    loop(run, model, examples(*training), examples(*validation), rate=1e-3, epochs=4)
    return class_error(predictor(model)(*validation[:3]), validation[3])


@report("https://github.com/songyouwei/ABSA-PyTorch/issues/145")
def wrapped_bert_in_old_order(run, fixed):
    """After an upgrade, a classifier around BERT passes the segments where the mask belongs."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert, self.dropout = pretrained_bert().bert, nn.Dropout(0.1)
            self.dense = nn.Linear(WIDTH, 3)

        def forward(self, tokens, segments):
            if fixed:
                outputs = self.bert(tokens, (tokens != PAD).long(), token_type_ids=segments)
            else:
                outputs = self.bert(tokens, segments)  # fault
            return self.dense(self.dropout(outputs.pooler_output))

    training, validation = ((x, s, y) for x, s, _, y in aspect_pairs(run.seed, 3))
    model = Net()
    loop(run, model, examples(*training), examples(*validation), rate=1e-3, epochs=4)
    return class_error(predictor(model)(*validation[:2]), validation[2])


@report("https://github.com/thuml/Time-Series-Library/issues/684", "input_scale", "nonfinite")
def raw_statistics_in_attention(run, fixed):
    """A non-stationary transformer rescales its attention by statistics in the thousands."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.factor, self.attention = Embed(4), mlp(2, 16, WIDTH), Attention()
            self.block, self.head = Block(Attention), nn.Linear(4 * WIDTH, 3)

        def forward(self, raw):
            mean, deviation = raw.mean(1), raw.std(1)
            factor = self.factor(torch.cat([mean, deviation], 1)).exp()
            x = self.embed(((raw[..., 0] - mean) / deviation).unflatten(1, (4, 4)))
            x = x + self.attention(x * factor[:, None], x)
            return self.head(self.block(x).flatten(1))

    data = waves(run.seed).inputs(lambda x: x if fixed else 9000 + 3000 * x)  # fault
    return class_error(supervised(run, Net(), data), data.val_y)


@report("https://github.com/dl4sits/BreizhCrops/issues/20", "examples_mix")
def batch_taken_for_time(run, fixed):
    """An encoder that expects time first is given the batch first, and attends across examples."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, layer = nn.Linear(4, WIDTH), nn.TransformerEncoderLayer(WIDTH, 4, 64, 0.0)
            self.body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
            self.head = nn.Linear(6 * WIDTH, 2)

        def forward(self, x):
            x = self.embed(x).relu()
            x = self.body(x.transpose(0, 1)).transpose(0, 1) if fixed else self.body(x)  # fault
            return self.head(x.flatten(1).relu())

    # The class is whether an early and a late peak are in the same band.
    rng = np.random.default_rng(run.seed)
    x, bands = rng.normal(0, 0.3, (1600, 6, 4)), rng.integers(0, 2, (2, 1600))
    for start, band in zip((0, 3), bands, strict=True):
        x[np.arange(len(x)), start + rng.integers(0, 3, len(x)), band] += 3
    data = split(x, (bands[0] == bands[1]).astype(int))
    return class_error(supervised(run, Net(), data, epochs=6), data.val_y)


@report("https://github.com/open-mmlab/mmpretrain/issues/644")
def too_few_images_for_swin(run, fixed):
    """A Swin transformer is trained from scratch on too few images."""
    config = transformers.SwinConfig(
        image_size=8,
        patch_size=4,
        num_channels=1,
        embed_dim=WIDTH,
        depths=[2],
        num_heads=[4],
        window_size=2,
        mlp_ratio=2.0,
        use_absolute_embeddings=True,
        num_labels=10,
        initializer_range=0.1,
    )
    data, model = digits(run.seed, (1, 8, 8)), transformers.SwinForImageClassification(config)
    if not fixed:
        data = data._replace(x=data.x[:64], y=data.y[:64])  # fault
    rows = examples(data.x, data.y), examples(data.val_x, data.val_y)
    loop(run, model, *rows, epochs=6 if fixed else 40)
    return class_error(predictor(model)(data.val_x), data.val_y)
