"""How well scores separate counterfeit from authentic."""

import numpy as np
from numpy.typing import NDArray
from sklearn import metrics

from fededauth_models.detector import THRESHOLD
from fededauth_models.folders import Labels
from fededauth_protocol.release import Metrics


def measure(labels: Labels, scores: NDArray[np.floating]) -> Metrics:
    """`labels` must hold both classes."""
    calls = scores >= THRESHOLD
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        labels, calls, average="binary", zero_division=0
    )
    return Metrics(
        images=len(labels),
        accuracy=float(metrics.accuracy_score(labels, calls)),
        precision=float(precision),
        recall=float(recall),
        f1=float(f1),
        auc=float(metrics.roc_auc_score(labels, scores)),
        log_loss=float(metrics.log_loss(labels, scores)),
    )
