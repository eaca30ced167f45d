"""How a table says that a run ended."""

import re
from typing import Literal

from epochbench.results.case_record import NoTime

_NEGATED = re.compile(r"\b(?:no|without|zero|0) (?:errors?|failures?|ooms?|crash(?:es)?|issues?)\b")
_SUCCESS = re.compile(
    r"ok(?:ay)?|success(?:ful(?:ly)?)?|succeeded|completed?|finished|done|pass(?:ed)?|good|valid"
    r"|converged|verified|baseline|yes|y|true|cd|[✓✔✅☑]"
)
_ENDINGS: dict[NoTime, str] = {
    "oom": r"\boom\b|out.?of.?me",
    "timeout": r"time.?out|timed.?out|time.?limit|\bhung\b|\bhangs?\b|deadline",
    "crashed": r"crash|fail|error|killed|cancel|\bdnf\b|pre.?empt|abort|interrupt|diverge|\bdied\b"
    r"|segfault|stopped|terminated|incomplete|unfinished|partial|requeued|unsuccessful"
    r"|(?:not|n't|never) (?:finish|complete|converge|ok|done|pass|succe)|^(?:no|false|x|[✗✘❌])$",
    "skipped": r"running|pending|queued|in.progress|skipped|not (?:run|tested|measured|supported)"
    r"|unsupported|\btb[ad]\b|\btodo\b",
}
_DOUBT = re.compile(
    r"estimat|extrapolat|project(?:ed|ion)|predict|guess|invalid|\bwrong\b|ignore|discard|so far"
    r"|\b(?:only|first|after|half)\b.{0,20}\b(?:steps|iter|epoch|batches|data)|subset"
    r"|(?:different|another|other) (?:gpu|machine|model|cluster|hardware|data|batch|node)"
)


def read(text: str) -> NoTime | Literal["passed"] | None:
    """None for a status that is not known."""
    words = _NEGATED.sub("ok", text[:200].lower().replace("_", " "))
    for status, pattern in _ENDINGS.items():
        if re.search(pattern, words):
            return status
    parts = re.findall(r"\w+|[^\s.,;!()-]", words)
    return "passed" if parts and all(map(_SUCCESS.fullmatch, parts)) else None


def casts_doubt(note: str) -> bool:
    """Whether a note may say that its row's time is not that of a whole, measured run."""
    if len(note) < 3 and note.isascii():
        return False
    return read(note) not in (None, "passed") or bool(_DOUBT.search(note[:500].lower()))
