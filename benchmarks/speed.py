"""Compares the tokens per second and the memory of grpo-lightning and TRL, on a GPU if there is one.

Run `python -m benchmarks.speed` on an idle machine.
"""

from dataclasses import replace

import torch

from benchmarks.arithmetic import best_gigaflops, needed_gigaflop
from benchmarks.meter import ON_GPU, Meter, in_new_process, print_header, print_row
from benchmarks.trainers import TRAINERS
from benchmarks.workloads import MODEL, WORKLOADS, gsm8k, option_parser
from grpo_lightning._common.stopwatch import PHASES

# The gradient accumulations to try. Each trainer's fastest result counts. On a CPU, TRL's few-shot step does not fit in
# 24 GB with an accumulation below 4, and is no faster with 16. TRL's hybrid step needs 11 GB with an accumulation of 8.
CPU_ACCUMULATIONS = {
    "few-shot": {"grpo-lightning": [2, 4], "TRL": [4]},
    "zero-shot": {"grpo-lightning": [2, 4], "TRL": [2, 4]},
    "preamble": {"grpo-lightning": [1, 4], "TRL": [4]},
    "hybrid": {"grpo-lightning": [2, 4], "TRL": [8, 16]},
    "images": {"grpo-lightning": [2, 4], "TRL": [2, 4]},
}
GPU_ACCUMULATIONS = (1, 2, 4)


def main() -> None:
    parser = option_parser(__doc__, steps=3)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="The workloads to run."
    )
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS), help="The trainers to time.")
    parser.add_argument(
        "--accumulations", type=int, nargs="+", help="Gradient accumulations to try, instead of the defaults."
    )
    options = parser.parse_args()
    problems, machine_rate = gsm8k(options.gsm8k), best_gigaflops()
    machine = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU threads"
    print(f"{machine}: {machine_rate:.0f} GFLOP/s")

    for name in options.workloads:
        rows = WORKLOADS[name].prompts(problems, options.steps)
        meters: dict[str, dict[int, Meter]] = {trainer: {} for trainer in options.trainers}
        print_header(name, "accumulation", "tokens/s, median", "each step", "peak GB")
        for trainer, own in meters.items():
            usual = GPU_ACCUMULATIONS if ON_GPU else CPU_ACCUMULATIONS[name][trainer]
            for accumulation in options.accumulations or usual:
                try:
                    with replace(WORKLOADS[name], accumulation=accumulation).with_its_model() as workload:
                        meter = own[accumulation] = in_new_process(TRAINERS[trainer], workload, rows, Meter())
                except torch.OutOfMemoryError:
                    print_row(trainer, accumulation, "does not fit", "", "")
                    continue
                each = ", ".join(f"{rate:.1f}" for rate in meter.rates)
                print_row(trainer, accumulation, meter.rate, each, meter.gigabytes)

        best = {trainer: max(own.values(), key=lambda meter: meter.rate) for trainer, own in meters.items() if own}
        if ours := best.get("grpo-lightning"):
            phases = ", ".join(f"{phase} {ours.mean(f'time/{phase}'):.2f} s" for phase in PHASES)
            print(f"\nA step: {phases}.")
        if ours and WORKLOADS[name].model == MODEL:
            share = needed_gigaflop(WORKLOADS[name], rows, ours) / sum(ours.seconds) / machine_rate
            print(f"That is {share:.0%} of the machine's rate.")
        if ours and "TRL" in best:
            own_memory, other_memory = (meters[trainer][max(meters[trainer])].gigabytes for trainer in TRAINERS)
            print(f"{ours.rate / best['TRL'].rate:.2f}x TRL's speed, in {own_memory / other_memory:.2f} of its memory.")


if __name__ == "__main__":
    main()
