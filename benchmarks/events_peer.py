"""Train mostlyai-engine's sequential model on an event table, and sample as many entities.

events.py runs this in the peer's own environment. It writes the seconds and the epochs as JSON.
"""

import argparse
import json
from pathlib import Path
from time import perf_counter

import pandas as pd
from mostlyai import engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workspace", type=Path, help="holds events.parquet, with entity and time")
    parser.add_argument("minutes", type=float, help="the limit, if it does not stop early")
    arguments = parser.parse_args()
    workspace = arguments.workspace
    events = pd.read_parquet(workspace / "events.parquet").astype({"time": "datetime64[ns]"})
    entities = events[["entity"]].drop_duplicates()
    engine.set_random_state(0)
    start = perf_counter()
    engine.split(
        tgt_data=events,
        ctx_data=entities,
        tgt_context_key="entity",
        ctx_primary_key="entity",
        model_type="TABULAR",
        # This encoding keeps times in order, by modeling the gaps.
        tgt_encoding_types={"time": "TABULAR_DATETIME_RELATIVE"},
        workspace_dir=workspace,
    )
    engine.analyze(workspace_dir=workspace)
    engine.encode(workspace_dir=workspace)
    engine.train(workspace_dir=workspace, max_training_time=arguments.minutes)
    trained = perf_counter()
    engine.generate(ctx_data=entities, workspace_dir=workspace)
    progress = pd.read_csv(workspace / "ModelStore/model-data/progress-messages.csv")
    result = {
        "training": trained - start,
        "sampling": perf_counter() - trained,
        "epochs": float(progress.epoch.max()),
    }
    (workspace / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
