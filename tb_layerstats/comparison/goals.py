"""Tells from a metric's name whether lower or higher is better."""

import re


def _words(pattern: str) -> re.Pattern[str]:
    """Matches whole words. Digits may stand beside one, as in "rouge1" and "ndcg@10"."""
    return re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])")


_LOSS = _words(r"[a-z]*loss(es)?")
_LOWER = _words(
    rf"{_LOSS.pattern}|err(ors?)?|cross_?entropy|b?ce|xent|nll|perplexity|ppl|bp[bcd]|divergence"
    r"|bits_per_[a-z]+|hinge|huber|log_?cosh|n?r?msl?e|[sw]?map?e|mase|[wcte]er|[fk]id|lpips|ece"
    r"|brier|f[pn]r|false_(posi|nega)tives?"
)
_HIGHER = _words(
    r"[a-z]*accurac(y|ies)|acc|precision|recall|sensitivity|specificity|(m|mean)?io_?u|jaccard|dice"
    r"|auc|auroc|auprc?|f1|f_?beta|r2|mcc|matthews|kappa|pearsonr?|spearmanr?|exact_match|ndcg"
    r"|mrr|(sacre)?bleu|rouge[a-z]*|meteor|chrf|psnr|ssim|cosine_similarity|rewards?|success_rate"
)
# These name a metric only if no more than a number or a split follows: "top1", not "top1_margin".
_HIGHER_AT_THE_END = re.compile(
    r"(?<![a-z])(top_?\d+|m?ap|returns?)([\d_]|train|val(id(ation)?)?|test|epoch|step|mean|ema)*$"
)
# After a metric's name, these make it another quantity, such as "loss_scale" or "reward_std".
_ABOUT_A_METRIC = _words(
    r"std(dev|err)?|sem|var(iance)?|scale|weight|coeff?(icient)?|lambda|alpha|factor|threshold"
    r"|ratio|gap|diff|delta|change|drop|improvement|reduction|count|steps|tokens|time|grad(ient)?"
)
_NEGATED = _words(r"(?<!false_)neg(ative)?|minus|inv(erse)?|best_(epoch|step)")


def goal_of(name: str) -> str:
    """Returns "min" or "max", or an empty string if the name leaves any doubt."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()
    lower, higher = (
        max((m.end() for m in way.finditer(text)), default=0) for way in (_LOWER, _HIGHER)
    )
    if _NEGATED.search(text) or _ABOUT_A_METRIC.search(text, max(lower, higher)):
        return ""
    # The last word decides in "accuracy_error", but "loss_dice" is a loss too.
    if lower > higher or _LOSS.search(text):
        return "min"
    return "max" if not lower and (higher or _HIGHER_AT_THE_END.search(text)) else ""
