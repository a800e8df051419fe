"""Small texts and series for the transformers of both frameworks."""

import numpy as np

from benchmarks.reports.data import split
from benchmarks.reports.errors import class_error

PAD, START, END, SEP, MASK, FIRST_WORD = range(6)
WORDS, VOCABULARY = 24, 48


def successors(language=0):
    """A table of the word that usually follows each word."""
    words = FIRST_WORD + np.random.default_rng(language).permutation(WORDS)
    return np.concatenate([np.arange(FIRST_WORD), words])


def words(rng, *shape):
    return FIRST_WORD + rng.integers(0, WORDS, shape)


def chains(seed, length=8):
    """Text in which six words in ten are the usual successor, and the text one place ahead."""
    rng, table = np.random.default_rng(seed), successors()
    text = words(rng, 3200, length + 1)
    for place in range(length):
        usual = rng.random(len(text)) < 0.6
        text[usual, place + 1] = table[text[usual, place]]
    return split(text[:, :-1], text[:, 1:])


def next_word_error(predict, text):
    """Shows `predict` one prefix at a time, so that it cannot look ahead."""
    scores = [np.asarray(predict(text[:, : end + 1]))[:, -1] for end in range(text.shape[1])]
    return class_error(np.stack(scores, 1), successors()[text])


def translations(seed, length=4):
    """Sentences, and their translations word for word with an end token."""
    source = words(np.random.default_rng(seed), 1600, length)
    return split(source, np.pad(successors()[source], ((0, 0), (0, 1)), constant_values=END))


def shifted(targets):
    return np.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=START)


def generate(predict, prompt, count):
    text = prompt
    for _ in range(count):
        scores = np.asarray(predict(text))[:, -1]
        text = np.column_stack([text, scores.argmax(-1)])
    return text[:, -count:]


def translation_error(predict, data):
    """The share of wrong words when `predict(source, prefix)` decodes greedily."""
    start, expected = shifted(data.val_y)[:, :1], data.val_y[:, :-1]
    found = generate(lambda prefix: predict(data.val_x, prefix), start, expected.shape[1])
    return class_error(np.eye(VOCABULARY)[found], expected)


def dialogues(seed, language=0):
    """Prompts, and padded answers of two or three words that follow from the prompt's last."""
    prompts, table = words(np.random.default_rng(seed), 1280, 6), successors(language)
    prompts[:, 0], prompts[:, -1] = START, SEP
    first = table[prompts[:, -2]]
    answers = np.stack([first, table[first], table[table[first]], np.full_like(first, END)], 1)
    answers[first % 2 == 0, 2:] = END, PAD
    return split(prompts, answers)


def about(rng, topic, length):
    """Sentences whose words are mostly among the three that belong to their topic."""
    own = FIRST_WORD + 3 * topic[:, None] + rng.integers(0, 3, (len(topic), length))
    return np.where(rng.random(own.shape) < 0.75, own, words(rng, *own.shape))


def masked(text, seed):
    """Hides some words. Returns the inputs, and labels that are -100 elsewhere."""
    hidden = (np.random.default_rng(seed).random(text.shape) < 0.2) & (text >= FIRST_WORD)
    return np.where(hidden, MASK, text), np.where(hidden, text, -100)


def tags(seed):
    """Sentences with a tag for each word: one of three kinds of name, or mostly none."""
    text = words(np.random.default_rng(seed), 1600, 10)
    return split(text, np.where(text < FIRST_WORD + 3, text - FIRST_WORD + 1, 0))


def waves(seed, length=16):
    """Noisy waves of one channel and any phase. The class is one of three frequencies."""
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 3, 1600)
    angles = (0.4 + 0.6 * y[:, None]) * np.arange(length) + rng.uniform(0, 6.28, (len(y), 1))
    return split((1.4 * np.sin(angles) + rng.normal(0, 0.2, angles.shape))[..., None], y)


def topics(seed, classes=8):
    rng = np.random.default_rng(seed)
    topic = rng.integers(0, classes, 1600)
    text = about(rng, topic, 10)
    text[:, 0] = START
    return split(text, topic)
