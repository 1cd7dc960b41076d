"""Plays random histories of one node against a rule for holding jobs, and says what went wrong in each.

It is the scheduler, the jobs, the kernel and the rule's caller. It knows the rule only by its four functions, and
judges it by what the jobs really use. For a long run: `cd tests && python -m support.node_histories 1000000`.
"""

import argparse
import collections
import multiprocessing
import random
import sys
from dataclasses import dataclass, field

from jobstarter.lending import holding_rule
from jobstarter.lending.holding_rule import Claim, left_behind

FAILURES = ("kill", "deadlock", "firm job held", "needless wait", "overtaken")
_MOST_TURNS = 100_000


class Failure(Exception):
    """Its argument is one of FAILURES."""


@dataclass(eq=False)
class Job:
    request: int
    reservation: int
    stride: int
    lowered: bool
    firm: bool
    path: list  # the sizes that it has yet to reach, from the last to the next
    lasting: bool = False
    leaves_files: bool = False
    head: object = None  # the job that submits it, once that has reached its last size
    children: list = field(default_factory=list)  # it ends only after these have ended
    peers: list = field(default_factory=list)  # it ends only after these have reached their last size
    use: int = 0
    grant: int = 0
    stops_at: object = None  # while it is held: the size to which it can still grow
    is_over: bool = False

    def claim(self):
        has_stopped = self.stops_at is not None and not self.can_move()
        return Claim(self.use, self.request, self.stride, self.grant, self.firm, self.lasting, has_stopped)

    def can_move(self):
        if self.stops_at is not None:
            return bool(self.path) and self.use < min(self.stops_at, self.path[-1])
        if self.path:
            return True
        return all(child.is_over for child in self.children) and not any(peer.path for peer in self.peers)


def random_job(rng, size, may_overrun):
    request = max(round(size * rng.choice((0.2, 0.5, 0.5, 0.9, 1.3)) * rng.uniform(0.4, 1)), 1)
    if rng.random() < 0.05:
        request = size + rng.randint(-2, 2)
    most, lowered = min(request, size), rng.random() < 0.8
    peak = most if rng.random() < 0.6 else rng.randint(1, most)
    if may_overrun and request < size and rng.random() < 0.3:
        peak = request + rng.randint(1, size)
    path = [rng.randint(0, peak) for _ in range(rng.randrange(3))]
    path.insert(rng.randint(0, len(path)), peak)
    stride = round(size * 0.5 * 0.03 ** rng.random()) if size > 20 else rng.randint(0, 3)
    reservation = rng.randint(1, max(most // rng.choice((2, 10)), 1)) if lowered else most
    return Job(request, reservation, stride, lowered, not lowered or rng.random() < 0.1, path)


def random_jobs(rng, size):
    """Return jobs in the order of their submission, some of which wait for others."""
    count, may_overrun = rng.randint(2, 24 if rng.random() < 0.02 else 7), rng.random() < 0.2
    jobs = [random_job(rng, size, may_overrun) for _ in range(count)]
    if rng.random() < 0.3:
        at = rng.randrange(count - 1)
        head = jobs[at]
        head.lasting, head.children = True, rng.sample(jobs[at + 1 :], rng.randint(1, count - at - 1))
        for child in head.children:
            child.head = head
    if rng.random() < 0.3:
        workers = rng.sample(jobs, rng.randint(2, min(count, 4)))
        for worker in workers:
            worker.lasting, worker.peers = True, workers
    if rng.random() < 0.2:
        for job in jobs:
            job.leaves_files = rng.random() < 0.4
    return jobs


class History:
    """One node's life. `seen` has the kinds of event that it had."""

    def __init__(self, seed, rule):
        self.rule, self.seen = rule, set()
        self.rng = rng = random.Random(seed)
        self.size = rng.choice((12, 100, 1000, 1 << 38))
        self.queue, self.waiting, self.started = random_jobs(rng, self.size), [], []
        self.files = 0
        self.files_shrink_capacity = rng.random() < 0.5  # or else the rule is told of them as a claim
        self.has_last_resort = rng.random() < 0.5  # or else a job that cannot start goes to another node
        self.idles = rng.random() < 0.1
        self.was_made_unsafe = False  # by something other than the rule

    def play(self):
        for _ in range(_MOST_TURNS):
            movers = [job for job in self.started if job.can_move()]
            arrival = self.next_arrival()
            if arrival and (not movers or self.rng.random() < 0.6):
                self.queue.remove(arrival)
                self.waiting.append(arrival)
                self.admit()
            elif movers:
                self.move(self.rng.choice(movers))
            elif self.queue or self.waiting or self.started:
                self.look_again()
            else:
                return
        raise Failure("deadlock")

    def next_arrival(self):
        """Return the first job that a scheduler could place here, which goes by reservations alone."""
        if not self.queue:
            return None
        room = self.size - sum([job.reservation for job in self.started + self.waiting])
        return next((job for job in self.queue if job.reservation <= room and not (job.head and job.head.path)), None)

    def as_told(self):
        """Return the claims and the capacity that the rule is given."""
        claims = [job.claim() for job in self.started]
        if self.files and not self.files_shrink_capacity:
            return [*claims, left_behind(self.files)], self.size
        return claims, self.size - self.files

    def decide(self):
        claims, capacity = self.as_told()
        for job, claim, grant in zip(self.started, claims, self.rule.grants(claims, capacity)):
            if not self.rule.is_held(claim, grant, capacity):
                job.stops_at = None
            elif job.stops_at is None:
                self.seen.add("held")
                if job.firm:
                    raise Failure("firm job held")
                if job.use <= job.request and self.all_fit(self.started):
                    raise Failure("needless wait")
                job.stops_at = min(job.use, self.fence(job)) + job.stride if job.grant else job.stride
            job.grant = grant

    def all_fit(self, jobs):
        return self.files + sum(job.request if job.use <= job.request else self.size for job in jobs) <= self.size

    def admit(self):
        for job in list(self.waiting):
            claims, capacity = self.as_told()
            has_lowered = bool(self.files) or job.lowered or any(other.lowered for other in self.started)
            if self.rule.may_start(claims, job.claim(), capacity, has_lowered=has_lowered):
                self.start(job)
                if not job.firm and any(
                    each.stops_at is not None and each.use <= each.request for each in self.started
                ):
                    raise Failure("overtaken")
            elif self.all_fit([*self.started, job]):
                raise Failure("needless wait")
            elif self.may_try_last_resort() and self.rule.has_first_step(claims, job.claim(), capacity):
                self.seen.add("last resort")
                self.was_made_unsafe = True
                self.start(job)
            else:
                self.seen.add("waited to start")

    def may_try_last_resort(self):
        return self.has_last_resort and all(job.lasting or job.stops_at is not None for job in self.started)

    def start(self, job):
        self.waiting.remove(job)
        self.started.append(job)
        self.decide()

    def fence(self, job):
        """Return the size at which the caller notices that a job has to be decided on."""
        capacity = self.size - self.files if self.files_shrink_capacity else self.size
        if job.firm or min(job.request, capacity) <= job.grant <= job.request:
            return job.request + 1 if job.use <= job.request else sys.maxsize
        return job.grant - job.stride

    def move(self, job):
        if not job.path:
            self.end(job, job.leaves_files)
            return
        target, fence = job.path[-1], self.fence(job)
        if job.stops_at is not None:
            self.grow(job, job.stops_at if self.rng.random() < 0.7 else self.rng.randint(job.use, job.stops_at))
        elif target < fence:
            self.grow(job, target)
        else:
            self.grow(job, max(fence + self.rng.choice((0, job.stride, self.rng.randint(0, job.stride))), job.use))
            if job.use > job.request:
                self.seen.add("past its request")
            self.decide()
            self.admit()
        if self.idles and self.rng.random() < 0.1:
            self.seen.add("taken for idle")
            job.lasting = self.was_made_unsafe = True
            self.decide()

    def grow(self, job, size):
        """Take a job towards its next size, and do as the kernel would if the node then has too little."""
        job.use = min(size, job.path[-1])
        if job.use == job.path[-1]:
            job.path.pop()
        while self.files + sum([each.use for each in self.started]) > self.size:
            victim = max(self.started, key=lambda each: each.use - each.request)
            if victim.use > victim.request:
                self.seen.add("killed past its request")
            elif self.files_shrink_capacity and self.files and job.use > self.size - self.files:
                self.seen.add("alone too large for a shrunk capacity")
                victim = job
            else:
                raise Failure("kill")
            self.end(victim, leaves_files=False)

    def end(self, job, leaves_files):
        for place in (self.queue, self.waiting, self.started):
            if job in place:
                place.remove(job)
        job.is_over, job.path = True, []
        if leaves_files:
            self.seen.add("files left")
            self.files += self.rng.randint(0, min(job.use, job.request))
            self.was_made_unsafe = True
        self.decide()
        self.admit()

    def look_again(self):
        """Decide once more on a node where nothing moves, as the caller does from time to time while a job waits."""
        before = len(self.waiting), [job.stops_at for job in self.started]
        self.decide()
        self.admit()
        if before == (len(self.waiting), [job.stops_at for job in self.started]):
            self.get_help()

    def get_help(self):
        """Judge a node on which nothing can move, and then do what an admin or the rest of the cluster would."""
        held = [job for job in self.started if job.stops_at is not None]
        if held:
            free = self.size - self.files - sum(job.use for job in self.started)
            kept = sum(job.grant - job.use for job in self.started if job.firm and job.use < job.grant)
            step = max(2 * job.stride + 1 for job in held)
            step += sum(2 * job.stride + 1 for job in self.started if not job.firm and job not in held)
            if not self.was_made_unsafe or free - kept > step:
                raise Failure("deadlock")
            self.seen.add("stuck with no memory left")
        if self.files:
            self.files = 0
            self.decide()
            self.admit()
        elif held:
            self.end(held[-1], leaves_files=False)
        elif self.started and (self.waiting or self.queue):
            self.seen.add("waited for a job elsewhere")
            self.end((self.waiting or self.queue)[0], leaves_files=False)
        else:
            raise Failure("deadlock")


def survey(seeds, rule=holding_rule):
    """Return the number of histories with each kind of event or failure, and the first seed for each failure."""
    counts, examples = collections.Counter(), {}
    for seed in seeds:
        history = History(seed, rule)
        try:
            history.play()
        except Failure as failure:
            history.seen.add(failure.args[0])
            examples.setdefault(failure.args[0], seed)
        counts.update(history.seen)
    return counts, examples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("histories", type=int)
    seeds, counts, examples = range(parser.parse_args().histories), collections.Counter(), {}
    with multiprocessing.Pool() as pool:
        for more, found in pool.imap(survey, [seeds[at : at + 2000] for at in seeds[::2000]]):
            counts.update(more)
            examples = {**found, **examples}
    print(f"Of {len(seeds):,} histories:")
    for event in (*sorted(counts.keys() - set(FAILURES)), *FAILURES):
        print(f"{counts[event]:>11,}  {event}" + (f", first with seed {examples[event]}" if event in examples else ""))
    return 1 if examples else 0


if __name__ == "__main__":
    sys.exit(main())
