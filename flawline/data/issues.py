"""Dataset issues. An error would give a wrong result; a warning describes a repair or an exclusion."""

from __future__ import annotations

import logging
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import Iterable, Iterator, List, Literal, Optional, Union, get_args

import msgspec

from flawline.core.errors import FlawlineError, InspectionError

logger = logging.getLogger(__name__)

# These values are the `kind` in the output of `check --json`.
ErrorKind = Literal[
    "ambiguous",
    "bad box",
    "bad class",
    "bad file",
    "bad row",
    "inverted masks",
    "lost labels",
    "misaligned",
    "missing folder",
    "no boxes",
    "no labels",
    "unreadable image",
    "wrong size",
]
WarningKind = Literal[
    "clipped",
    "conflicting copies",
    "duplicate box",
    "duplicate picture",
    "empty box",
    "missing class",
    "missing split",
    "moved",
    "orphan",
    "outlier",
    "resized",
    "reversed box",
    "similar classes",
    "unlabelled",
    "unlisted",
    "unnamed classes",
    "unread labels",
    "unreviewed",
]
IssueKind = Union[ErrorKind, WarningKind]
_WARNING_KINDS = frozenset(get_args(WarningKind))
_MAX_ERRORS_IN_MESSAGE = 5


class DatasetIssue(msgspec.Struct, frozen=True, gc=False):
    severity: Literal["error", "warning"]
    kind: IssueKind
    path: str = msgspec.field(name="file")
    line: Optional[int]
    cause: str  # continues the sentence that starts with `path`
    remedy: str

    @property
    def is_error(self) -> bool:
        return self.severity == "error"

    @property
    def location(self) -> str:
        return f"{self.path}:{self.line}" if self.line else self.path

    def __str__(self) -> str:
        return f"{self.location} {self.cause}. {self.remedy}"


class IssueList(List[DatasetIssue]):
    def add(self, kind: IssueKind, path: Path | str, cause: str, remedy: str, line: int | None = None) -> None:
        self.append(
            DatasetIssue("warning" if kind in _WARNING_KINDS else "error", kind, str(path), line, cause, remedy)
        )

    @contextmanager
    def capture_read_errors(self, path: str) -> Iterator[None]:
        """Record a failure to read or parse `path` as an issue, so that the remaining files are still checked."""
        try:
            yield
        except OSError as error:
            self.add("bad file", path, f"cannot be read: {error.strerror}", "Check its permissions.")
        except UnicodeError:
            self.add("bad file", path, "is not UTF-8 text", "Save it as UTF-8.")
        except (OverflowError, SystemError):  # msgspec 0.18 raises the latter for an integer beyond the float range
            self.add("bad file", path, "has a number that is too large", "Correct it, or export it again.")
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            self.add("bad file", path, f"cannot be parsed: {error}", "Correct it, or export it again.")

    def log_summary(self) -> None:
        """Log one warning per kind, with its first issue and the number of others."""
        first_issues = {issue.kind: issue for issue in reversed(self)}
        for kind, count in Counter(issue.kind for issue in self).items():
            suffix = f" ({count - 1} more of this kind: see `flawline check`)" if count > 1 else ""
            logger.warning("%s%s", first_issues[kind], suffix)


def combine_errors(issues: Iterable[DatasetIssue]) -> FlawlineError | None:
    """One exception with the first error's attributes and the other errors after its remedy, or None."""
    errors = [issue for issue in issues if issue.is_error]
    if not errors:
        return None
    first = errors[0]
    lines = [first.remedy, *map(str, errors[1:_MAX_ERRORS_IN_MESSAGE])]
    if len(errors) > _MAX_ERRORS_IN_MESSAGE:
        lines.append(f"`flawline check` lists {len(errors) - _MAX_ERRORS_IN_MESSAGE} more errors.")
    error_type = InspectionError if all(issue.kind == "unreadable image" for issue in errors) else FlawlineError
    return error_type(first.cause, "\n".join(lines), first.location)
