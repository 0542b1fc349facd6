"""The figures of a run: printed and saved one by one, so that a kill loses none."""

import json
import math
import os
import threading

NUMBERS = {"first": "first, s", "warm": "warm, s", "gap": "true gap", "error": "error"}
KEYS = ("device", "part", "case")
# A case's status. The first three mean that it has run to its end, gone wrong, or overrun its own limit.
DONE, FAILED, TIMED_OUT = "done", "failed", "timed out"
# These mean that the run ended during the case, or before it.
UNFINISHED, SKIPPED = "unfinished", "skipped"


def read_rows(path):
    """The rows of earlier runs, by their `KEYS`."""
    if not path.exists():
        return {}
    try:
        return {tuple(row[key] for key in KEYS): row for row in json.loads(path.read_text("utf-8"))}
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{path} holds something other than the figures of bench device") from None


def shown(value):
    if isinstance(value, bool):
        return "yes" if value else "NO"
    return f"{value:.3g}" if isinstance(value, float) else str(value)


class Report:
    """A row for each case. It replaces only an earlier run's row for the same case on the same device."""

    def __init__(self, path, device):
        self.path, self.device, self.rows = path, device, {}
        self._earlier, self._lock = read_rows(path), threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        self._save()

    def add(self, part, case, **figures):
        key = self.device, part, case
        # JSON has no NaN or infinity.
        figures = {
            name: str(value) if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in figures.items()
        }
        with self._lock:
            row = self.rows.setdefault(key, dict(zip(KEYS, key, strict=True), status=UNFINISHED))
            if row.get("right") is False:  # One failed check is enough.
                figures.pop("right", None)
            row |= figures
            self._save()
            print(f"{part}, {case}:", ", ".join(f"{k} {shown(v)}" for k, v in figures.items()), flush=True)

    def skip(self, part, case):
        """Record the case as skipped, unless it has a row."""
        if (self.device, part, case) not in self.rows:
            self.add(part, case, status=SKIPPED)

    @property
    def is_right(self):
        return all(
            row.get("right", True) and row["status"] not in (FAILED, TIMED_OUT) for row in self.rows.values()
        )

    def summarise(self):
        columns = {"part": "part", "case": "case", **NUMBERS}
        columns |= {name: name for name in ("right", "status", "note", "reason")}
        print(f"\n| {' | '.join(columns.values())} |")
        print(f"|{'|'.join('--:' if name in NUMBERS else '---' for name in columns)}|")
        for row in self.rows.values():
            if row["status"] != SKIPPED:
                print(f"| {' | '.join(shown(row.get(name, '')) for name in columns)} |")
        print()
        self._list("Skipped for time", lambda row: row["status"] == SKIPPED)
        self._list("Cut short by the time limit", lambda row: row["status"] == UNFINISHED)
        self._list("Not compared with a reference", lambda row: "unchecked" in row)
        print(f"The figures are in {self.path}.", flush=True)

    def _list(self, title, chosen):
        parts = {}
        for row in filter(chosen, self.rows.values()):
            parts.setdefault(row["part"], []).append(row["case"])
        if parts:
            print(f"{title}:", ", ".join(f"{part} ({'; '.join(cases)})" for part, cases in parts.items()))

    def _save(self):
        rows = dict(self._earlier)
        for key, row in self.rows.items():
            # A case that time left without figures says nothing against what an earlier run found.
            if key not in rows or row["status"] == DONE or row.keys() - {*KEYS, "status"}:
                rows[key] = row
        # A rename is atomic, so the file is always whole.
        draft = self.path.with_name(f"{self.path.name}.tmp")
        draft.write_text(json.dumps([*rows.values()], indent=1), "utf-8")
        os.replace(draft, self.path)
