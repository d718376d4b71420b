"""A line of the report. The fields are the JSON's keys, which are public."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "warn", "fail", "skip"]

ENVIRONMENT = "environment"


@dataclass(frozen=True)
class Finding:
    group: str  # ENVIRONMENT, or a device and what was checked on it: "cuda:0 tuned"
    name: str
    status: Status
    detail: str = ""
    fix: str = ""
    log: str = ""  # the last output of a process that failed, with its traceback
