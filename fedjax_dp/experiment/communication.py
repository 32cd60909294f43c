"""What a user sends and receives, as float32. The frozen backbone is there beforehand."""

from typing import Any

from fedjax_dp.models import tuning
from fedjax_dp.privacy.plan import Plan

_BYTES = 4


def communication(
    plan: Plan, params: tuning.Params, multi_label: bool, own: int = 0
) -> dict[str, Any]:
    """The most in one round, each stage's round, and what a user expects over the whole run.

    `own` is the size of the vector of the user's own algorithm.
    """
    width, classes = params["head/kernel"].shape
    head, triangle = (width + 1) * classes, width * (width + 1) // 2  # Of a symmetric matrix.
    trained = sum(value.size for value in tuning.trained(params).values())
    numbers = {  # Sent, and received.
        "mean": (width, 0),
        "covariance": (triangle, width),
        "class_statistics": (head + (width + 1) * multi_label, 0),
        "head": (head, head),
        "fedopt": (trained, trained),
        "custom": (own, trained),
    }
    stages, sent, received = [], 0.0, 0.0
    for index, stage in enumerate(plan.stages):
        up, down = (_BYTES * count for count in numbers[stage.name])
        once = _BYTES * triangle * (index > 0 and plan.stages[index - 1].name == "covariance")
        turns = stage.rounds * stage.cohort_size / plan.population
        sent, received = sent + turns * up, received + turns * down + once
        stages.append({"name": stage.name, "upload_bytes": up, "download_bytes": down + once})
    most_up, most_down = (max(s[key] for s in stages) for key in ("upload_bytes", "download_bytes"))
    return {
        "parameters": most_up // _BYTES,
        "upload_bytes": most_up,
        "download_bytes": most_down,
        "total_upload_bytes": round(sent),
        "total_download_bytes": round(received),
        "stages": stages,
    }
