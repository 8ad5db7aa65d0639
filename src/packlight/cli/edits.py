"""`remove`, `extract`, `rename` and `merge`: the commands that write a new pack from old ones."""

import sys
from argparse import Namespace

from packlight.errors import listing
from packlight.inference.pack import Pack, open_pack
from packlight.inference.pack import merge as merge_packs


def remove(options: Namespace) -> None:
    _save(open_pack(options.pack).without(*options.task), options.out)


def extract(options: Namespace) -> None:
    pack = open_pack(options.pack).only(*options.task)
    _save(pack.without_base() if options.without_base else pack, options.out)


def rename(options: Namespace) -> None:
    _save(open_pack(options.pack).renamed(options.task, options.to), options.out)


def merge(options: Namespace) -> None:
    _save(merge_packs(map(open_pack, options.packs), options.replace), options.out)


def _save(pack: Pack, out: str) -> None:
    pack.save(out)
    held = ", without their base," * pack.contents.lacks_base
    print(f"Wrote {len(pack.tasks)} task(s){held} to {out}: {listing(pack.tasks)}", file=sys.stderr)
