#!/bin/sh
# Run every benchmark in docs/performance.md, one after another: about 6 hours on 2 cores.
# The argument is a directory with the data files that the page lists. QUICK=1 cuts the budgets and
# leaves out the table generators, to check that everything runs. Plots go to build/bench.
set -eu
data=${1:?Give the directory of data files: make bench DATA=DIRECTORY}
temporary=$(mktemp -d)
python=.venv/bin/python
plots=build/bench
mkdir -p "$plots"
trap 'rm -rf "$temporary"' EXIT

choose_budget() { if [ -n "${QUICK:-}" ]; then echo "$2"; else echo "$1"; fi; }
run_benchmark() {
    printf '\n## %s\n\n' "$*"
    script=$1
    shift
    "$python" "benchmarks/$script.py" "$@"
}

for images in fashion glyphs; do
    run_benchmark image_training "$images" $(choose_budget "" "--seconds 8 --speedups 4 2 --samples 50") \
        --plot "$plots/race-$images.png" --picture "$plots/samples-$images.png"
done
run_benchmark sampling $(choose_budget "" "--images 2 --steps 5 --baseline-steps 10 --rounds 1") --plot "$plots/race-sampling.png"
quick_flags=$(choose_budget "" "--seconds 8 --speedups 2")
run_benchmark text_training "$data/tinyshakespeare.txt" $quick_flags --plot "$plots/race-shakespeare.png"
run_benchmark text_training $quick_flags --plot "$plots/race-python.png"
run_benchmark step_overhead --seconds "$(choose_budget 15 2)"
run_benchmark operations --scales $(choose_budget "1 10" 1)
run_benchmark checkpoint "$data/cifar10_test_100.npz"

run_benchmark fashion "$temporary/fashion"
.venv/bin/backdrift train "$temporary/fashion" --out "$temporary/run" --minutes "$(choose_budget 5 0.2)"
.venv/bin/backdrift train-classifier "$temporary/run" "$temporary/fashion" --out "$temporary/guide" \
    --minutes "$(choose_budget 1.5 0.1)"
run_benchmark guidance "$temporary/run" "$temporary/guide" --pictures "$temporary"

run_benchmark entropy --steps "$(choose_budget 500 50)"
run_benchmark categorical_kernels
run_benchmark masked_sampling --seconds "$(choose_budget 5 1)"
run_benchmark sequence_bounds lines "$data/names.txt" --minutes "$(choose_budget 3 0.1)"
run_benchmark sequence_bounds text "$data/tinyshakespeare.txt" --minutes "$(choose_budget 20 0.1)"
run_benchmark sequence_bounds alignment "$data/luciferase_msa.fa.gz" --minutes "$(choose_budget 5 0.1)" \
    --scored 200
run_benchmark image_kernels --minutes "$(choose_budget 0.75 0.05)" --picture "$temporary/kernels.png"
run_benchmark sequence_bounds lines "$data/names.txt" --minutes "$(choose_budget 0.5 0.05)" \
    --scored 600 --processes absorbing uniform ordinal embedding autoregressive

run_benchmark posteriors --data "$data" $(choose_budget "--peers nsf-fast fmpe" "--seconds 4 --parts two_moons --peers")
if [ -d "$data/bsds500" ]; then
    for task in denoise enlarge; do
        run_benchmark image_pairs "$data/bsds500" "$task" --run "$temporary/$task" \
            --minutes "$(choose_budget 10 0.1)" --picture "$plots/$task.png"
    done
fi
for symbols in digits letters; do
    run_benchmark prompts "$symbols" --minutes "$(choose_budget 1 0.1)" --picture "$plots/$symbols.png"
done
run_benchmark molecules "$data" --minutes "$(choose_budget 20 0.2)" --plot "$plots/molecules.png"
run_benchmark pairs "$data" --minutes "$(choose_budget 2 0.1)"
run_benchmark mutants --data "$data" $(choose_budget "" "--count 100")
run_benchmark conditional_operations --scales $(choose_budget "1 10" 1)

run_benchmark series_imputation "$data" $(choose_budget "" "--seconds 3 --peer-seconds 3 --peers SAITS")
run_benchmark series_forecasts "$data" $(choose_budget "" "--series nile")
run_benchmark series_operations $(choose_budget "" "--stores 10 --no-large")

quick_flags=$(choose_budget "" "--steps 50")
run_benchmark table_imputation "$data/penguins.csv" $(choose_budget "$data/adult_train.csv $data/magic.csv" "") $quick_flags
run_benchmark tables "$data" --tables penguins $(choose_budget "adult shoppers magic" "") $quick_flags
run_benchmark large_data reading
run_benchmark large_data tables --sample-fraction "$(choose_budget 1 0.01)"
if [ -z "${QUICK:-}" ]; then
    # These peers hold pandas back, so they get an environment of their own.
    python3 -m venv "$temporary/peers"
    "$temporary/peers/bin/pip" install --quiet . ctgan mostlyai-engine
    python="$temporary/peers/bin/python"
    run_benchmark tables "$data" --tables adult --peers tvae mostlyai
    # The sequential model needs an older torch, which has no build for Python 3.15.
    python3.14 -m venv "$temporary/mostly"
    "$temporary/mostly/bin/pip" install --quiet mostlyai-engine 'pandas<3'
    python=.venv/bin/python
    run_benchmark events "$data" --tables cdnow baskets --peer-python "$temporary/mostly/bin/python"
fi
