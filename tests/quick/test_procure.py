import csv
import itertools
import random

import numpy as np
import pytest

from jobfit.plan.procurement import search
from jobfit.plan.procurement.packages import Constraint, list_packages
from jobfit.plan.procurement.ranking import Trials
from jobfit.plan.simulation.model import Server
from support.clusters import GB, JOBS_HEADER, Job, as_csv, plain_schedule, random_jobs
from support.commands import Commands

QUOTES = """name,category,mem_gb,cores,gpus,price_usd
small,compute,16,4,0,1100
wide,compute,16,16,0,2300
big,bigmem,64,8,0,2900
gpu1,gpu,16,4,1,3100
gpu2,gpu,32,8,2,4700
"""


@pytest.fixture
def jobfit(tmp_path, capsys):
    return Commands(tmp_path, capsys)


def inputs(jobfit, budget, quotes=QUOTES, jobs=None):
    jobs = jobs if isinstance(jobs, str) else as_csv(JOBS_HEADER, jobs or random_jobs(1, 120))
    return "--jobs", jobfit.file("jobs.csv", jobs), "--quotes", jobfit.file("quotes.csv", quotes), "--budget", budget


def test_the_packages_are_those_of_an_exhaustive_listing():
    for seed in range(20):
        seeded = random.Random(seed)
        quotes = [Server(f"q{n}", 1, 1, n % 2, price=seeded.randrange(3, 12), category="abc"[n % 3]) for n in range(6)]
        budget, listed = seeded.randrange(12, 30), []
        for choice in itertools.product((0, 3), (1, 4), (2, 5)):
            prices = [quotes[at].price for at in choice]
            for counts in itertools.product(range(10), repeat=3):
                bought = tuple(sorted((at, count) for at, count in zip(choice, counts) if count))
                if 0 <= budget - np.dot(prices, counts) < min(prices) and any(at % 2 for at, _ in bought):
                    listed.append(bought)
        packages = list_packages(quotes, budget, [Constraint("gpu", 1)])
        assert sorted(tuple(packages.contents(at)) for at in range(len(packages))) == sorted(set(listed))
        assert packages.listed == len(listed)


def test_every_ranked_wait_is_a_simulated_one(jobfit):
    jobs, existing = random_jobs(1, 120), jobfit.file("nodes.csv", "name,mem_gb,cpus\nold,16,2\n")
    result = jobfit.json("procure", *inputs(jobfit, 14000, jobs=jobs), "--nodes", existing, "--top", 5)
    sizes = {row[0]: (int(row[2]) * GB, int(row[3]), int(row[4])) for row in csv.reader(QUOTES.splitlines()[1:])}
    for entry in result["ranking"]:
        nodes = [(f"{name}{n}", *sizes[name]) for name, count in entry["servers"].items() for n in range(count)]
        starts = plain_schedule(jobs, [("old", 16 * GB, 2, 0), *nodes], "best-fit")
        waits = [starts[job.name][0] - job.submit for job in jobs if job.name in starts]
        assert (entry["mean_wait_s"], entry["unplaceable"]) == (pytest.approx(np.mean(waits)), len(jobs) - len(waits))
        assert 14000 - 2300 < entry["price"] <= 14000
    assert result["existing"]["unplaceable"] > 0
    assert sum(result["budget_split"].values()) == pytest.approx(1)


def test_jobs_that_fit_nowhere_count_against_a_package(jobfit):
    jobs = [Job("huge", 60 * GB, 1, 0, 9, 9, 0), *(Job(n, GB, 4, 0, 100, 100, 0) for n in range(40))]
    options = inputs(jobfit, 4700, jobs=jobs)
    ranking = jobfit.json("procure", *options)["ranking"]
    assert (ranking[0]["servers"], ranking[0]["unplaceable"]) == ({"small": 1, "big": 1}, 0)
    assert ranking[-1]["unplaceable"] == 1
    assert jobfit.json("procure", *options, "--unplaceable-wait", "10m")["ranking"][0]["servers"] == {"wide": 2}


def test_a_trace_with_gpu_jobs_gets_a_gpu_node_unless_told_otherwise(jobfit):
    options = (*inputs(jobfit, 9000), "--top", 100)
    assert min(entry["gpus"] for entry in jobfit.json("procure", *options)["ranking"]) == 1
    free = jobfit.json("procure", *options, "--at-least", "gpu=0", "--at-most", "bigmem=0")["ranking"]
    assert (min(entry["gpus"] for entry in free), max(entry["spent"]["bigmem"] for entry in free)) == (0, 0)


def test_the_search_finds_the_best_and_carries_on_after_an_interruption(jobfit, monkeypatch):
    options = (*inputs(jobfit, 52000, jobs=random_jobs(2, 600)), "--top", 10)
    truth = jobfit.json("procure", *options, "--simulations", 9999, "--workdir", jobfit.directory / "all")
    assert truth["simulated"] == truth["packages"] > 400
    calls, real = itertools.count(), Trials.wait_s

    def interrupted(*arguments, **named):
        if next(calls) == 20:
            raise KeyboardInterrupt
        return real(*arguments, **named)

    monkeypatch.setattr(Trials, "wait_s", interrupted)
    jobfit("procure", *options, "--simulations", 100, status=130)
    with next((jobfit.directory / "state/procure").iterdir()).open("a") as progress:
        progress.write("7 1.2")
    outputs = ("--csv", jobfit.directory / "out.csv", "--plot", jobfit.directory / "out.png")
    found = jobfit.json("procure", *options, "--simulations", 100, *outputs)
    assert (found["simulated"], 15 < found["resumed"] < 25) == (100, True)
    assert sum(entry["mean_wait_s"] <= truth["ranking"][-1]["mean_wait_s"] for entry in found["ranking"]) >= 8
    assert truth["surrogate"]["rmse_s"] < truth["surrogate"]["spread_s"] / 2
    assert truth["correlations"]["mean_wait_s"]["mean_wait_s"] == pytest.approx(1)
    rows = list(csv.DictReader((jobfit.directory / "out.csv").read_text().splitlines()))
    assert (len(rows), float(rows[0]["mean_wait_s"])) == (100, pytest.approx(found["ranking"][0]["mean_wait_s"]))
    assert (jobfit.directory / "out.png").stat().st_size > 10_000


def test_it_warns_only_where_the_leaders_cannot_be_told_apart(jobfit):
    def warns(cores, price):
        quotes = f"name,mem_gb,cores,price\na,64,4,1000\nb,64,{cores},{price}\n"
        jobs = [Job(n, GB, 1, 0, 900, 600, n) for n in range(200)]
        return "cannot tell 2 of the best 2 apart" in jobfit("procure", *inputs(jobfit, 4000, quotes, jobs)).err

    assert (warns(8, 2000), warns(12, 2000)) == (True, False)


@pytest.mark.parametrize(("hot_mib", "best"), [(1000, "nvme"), (7000, "memory")])
def test_the_hot_sets_decide_between_memory_and_nvme(jobfit, hot_mib, best):
    quotes = "name,mem_gb,cores,swap_iops,price\ncores,32,32,,1000\nnvme,32,16,100000,1000\nmemory,64,16,,1000\n"
    jobs = "submit,runtime,cpus,mem_gb,demand_mib,hot_mib\n" + f"0,3600,1,8,7000,{hot_mib}\n" * 100
    result = jobfit.json("procure", *inputs(jobfit, 2000, quotes, jobs), "--reservation", "optimal")
    assert (result["ranking"][0]["servers"], result["best_without_swap"]["servers"]) == ({best: 2}, {"memory": 2})


def test_precision_recall_and_f1():
    true_s = np.arange(100.0)
    guessed_s = np.where(true_s == 0, 99, true_s)
    assert search.at_k(guessed_s, true_s, 10) == {"k": 10, "precision": 0.4, "recall": 0.8, "f1": 8 / 15}


def test_prices_have_their_currency_and_no_legend_covers_a_plot(jobfit, monkeypatch):
    drawn = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: drawn.append(figure))
    assert (
        "Packages for 9,000 USD" in jobfit("procure", *inputs(jobfit, 9000), "--plot", jobfit.directory / "a.png").out
    )
    drawn[0].draw_without_rendering()
    legends = [axes.get_legend().get_window_extent() for axes in drawn[0].axes]
    assert not any(legend.overlaps(axes.get_window_extent()) for legend in legends for axes in drawn[0].axes)


def test_quotes_from_a_spreadsheet_read_like_clean_ones(jobfit):
    rows = [row.split(",") for row in QUOTES.splitlines()[1:]]
    lines = [f"{n};{kind.upper()};{gb} GB;{cores};{gpus};${int(price):,}" for n, kind, gb, cores, gpus, price in rows]
    saved = "\r\n".join(["Quotes of 2024;;;;;", "Name;Category;Memory;Cores;GPUs;Price", *lines, ";;;;;"])
    clean = jobfit.json("procure", *inputs(jobfit, 9000))
    assert jobfit.json("procure", *inputs(jobfit, "$9,000", saved), "--restart") == clean


@pytest.mark.parametrize(
    ("budget", "quotes", "more", "message"),
    [
        (1000, QUOTES, (), "buys nothing; the cheapest is small, at 1,100"),
        (3000, QUOTES, (), "give --at-least gpu=0"),
        ("50M", QUOTES, (), "too many packages to list"),
        ("1e18", QUOTES, (), "too many packages to list"),
        ("€9k", QUOTES, (), "the budget is in EUR and the quotes are in USD"),
        ("lots", QUOTES, (), '--budget: "lots" is not a number'),
        (9000, QUOTES, ("--at-least", "tpu=1"), "one of compute, bigmem, gpu, nodes, cpus"),
        (9000, QUOTES, ("--at-most", "gpu"), "write it like gpu=1"),
        (90000, QUOTES, ("--simulations", 5), "raise --simulations"),
        (9000, QUOTES + "free,gpu,16,4,1,", (), "quotes.csv:7: it has no price"),
        (9000, QUOTES + "odd,gpu,16,4,1,on request", (), 'quotes.csv:7: price_usd: "on request" is not a number'),
        (9000, QUOTES + "big,gpu,16,4,1,5", (), '2 quotes are named "big"'),
    ],
)
def test_bad_input_names_its_cause(jobfit, budget, quotes, more, message):
    assert message in jobfit("procure", *inputs(jobfit, budget, quotes), *more, status=2).err
