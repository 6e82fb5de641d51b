"""What every screening benchmark starts from."""

import argparse
from dataclasses import replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from fededauth_authenticator.config import EncoderSettings
from fededauth_authenticator.encoder import load_encoder
from fededauth_authenticator.reference import read_golden
from fededauth_models.runtime import OnnxModel
from fededauth_protocol.subject import Subject
from pool import read_corpus


class Setting:
    """Reads the command line. Everything runs on one thread, so seeds can run side by side."""

    def __init__(self, description: str | None) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("corpus", type=Path)
        parser.add_argument("--work", type=Path, default=Path("runs/screening"))
        parser.add_argument("--part", choices=("report", "tuning"), default="report")
        parser.add_argument("--seeds", type=int, nargs="+", default=[201, 202, 203])
        options = parser.parse_args()
        threadpool_limits(1)
        self.seeds: list[int] = options.seeds
        self.work: Path = options.work / options.part
        self.work.mkdir(parents=True, exist_ok=True)
        self.corpus = read_corpus(options.corpus, options.part)
        self.golden = read_golden(options.corpus / "golden", Subject(), 0.01)
        encoder = load_encoder(EncoderSettings(), 64)
        self.encoder = replace(encoder, embed=OnnxModel(encoder.onnx, 64, threads=1))
