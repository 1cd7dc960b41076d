"""Builds everything that a decision knows beyond the request, for submission, the steward, replay and simulation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Optional

from esub.decision import stand_ins
from esub.decision.job_variables import NO, OPT_OUT_VARIABLE, PROBE_VARIABLE, RERUN_VARIABLE, Probe, parse_reruns
from esub.decision.stand_ins import Basis, Chosen
from esub.policy.model import Actions, Walltime
from esub.request import IN_ADVANCE_RESERVATION, Request
from esub.signature.identify import OPEN_ENDED, Identity
from jobcache.learning.r_predict import MIN_RUNS, Estimate, Knowledge
from jobcore.codec import changed
from jobcore.cost import Node
from jobcore.records import OPTED_OUT, Reports, Reruns, TypeReport
from jobcore.resources import UNKNOWN, UNLIMITED, describe, number


@dataclass(frozen=True)
class History:
    """What has been learned about one kind of job. Fill in the stand-ins only if `needs_stand_ins` says so."""

    knowledge: Optional[Knowledge] = None  # from its own runs
    reports: Reports = ()  # of the nodes
    variant: Optional[str] = None
    left_types: tuple[str, ...] = ()  # the server types of the queue that it left once it was sized
    # The stand-ins for its own runs:
    earlier: Optional[Knowledge] = None  # of its signature before an upgrade
    imported: Optional[Knowledge] = None  # of jobs like it, from the scheduler's accounting
    pool: Optional[Knowledge] = None  # of other users who share their runs
    family: Optional[Knowledge] = None
    user_prior: Optional[Knowledge] = None
    site_prior: Optional[Knowledge] = None
    may_go_below_demand: bool = True  # False for the steward, since that takes controls which only a tag can carry
    node: Optional[Node] = None  # that a replay counts in; otherwise the scheduler's hosts say


@dataclass(frozen=True)
class DecisionInputs(History):
    """Everything that the decision knows beyond the request: the job's history, and what it and its command say."""

    floor_mib: Optional[int] = None  # from a heap size or the like in the command
    unlearnable: Optional[str] = None  # why its command says too little about what it needs
    opted_out: bool = False
    probe: Optional[Probe] = None
    draw: float = 1.0  # a random number below 1, which picks the runs for trials
    input_mib: Optional[float] = None
    now: Optional[float] = None
    held_back: bool = False  # for the control group
    reruns: Optional[Reruns] = None
    no_reruns: str = "the job does not say that it may be run again"
    rerun_text: Optional[str] = None  # its `#JOBFIT rerun` or JOBFIT_RERUN
    min_runs: int = MIN_RUNS
    in_workflow: bool = False
    lasting: bool = False  # see `Identity.lasting`
    by_phase: bool = True  # False for a reservation that has to cover the whole job, whatever its walltime plan
    out_of_bounds: Optional[str] = None  # why the scheduler's own limits allow it no learned value
    is_harmless: bool = True  # whether a guess that is too low is; it is not if the job's limit follows the guess
    guesses_for_all: bool = False  # under `from_prior`, which also keeps the margin thin

    def barrier(self, request: Request, actions: Actions) -> Optional[str]:
        """Return why no history could size the job, or None if one could."""
        fixed = _why_fixed(request, actions, opted_out=self.opted_out)
        return fixed or (None if _takes_prior(request, actions) else self.why_no_signature(request))

    def why_no_signature(self, request: Request) -> Optional[str]:
        """Return why no earlier run can be said to be of this job's kind, so that only a prior could size it."""
        return _why_no_signature(request, self.unlearnable)

    def swap_lack(self, server_type: str) -> Optional[str]:
        """Return why jobs may not go below their demand on this server type, or None if they may."""
        report = self.report_of(server_type)
        return report.no_swap if report else "no sidecar has reported swap"

    def report_of(self, server_type: str) -> Optional[TypeReport]:
        """Return what the nodes of this server type report, or None if no sidecar there has been heard from."""
        for report in self.reports:
            if report.server_type == server_type:
                return report
        return None

    def under(self, actions: Actions) -> DecisionInputs:
        """Return the inputs without the stand-ins that only other rules, such as those in shadow mode, allow."""
        return replace(
            self,
            min_runs=actions.min_runs or MIN_RUNS,
            pool=self.pool if actions.shares_runs else None,
            family=self.family if actions.starts_from_family else None,
            user_prior=self.user_prior if actions.starts_from_prior else None,
            site_prior=self.site_prior if actions.starts_from_prior else None,
            is_harmless=not actions.ties_limit,
            guesses_for_all=actions.starts_from_prior,
        )

    @property
    def sources(self) -> list[Knowledge]:
        """Return all that is known of the job and of similar jobs, the most telling first."""
        return [each for each in (self.knowledge, self.earlier, self.imported, self.pool, self.family) if each]

    @property
    def own_estimates(self) -> list[Estimate]:
        """Return the estimates from runs of the job's own kind, on all server types."""
        return [each for known in (self.knowledge, self.earlier, self.imported) if known for each in known.estimates]

    @property
    def measured(self) -> Optional[Knowledge]:
        """Return the most telling runs that a sidecar has seen, which show whether the nodes limit memory."""
        for each in (self.knowledge, self.earlier, self.pool, self.family, self.site_prior):
            if each and each.estimates:
                return each
        return None

    @property
    def pinned_mib(self) -> Optional[int]:
        for each in self.sources:
            if each.pinned_mib:
                return each.pinned_mib
        return None

    def choose(self, server_type: str) -> Optional[Chosen]:
        """Return the estimate that applies to the job on this server type, and whose runs it is made of."""
        chosen = self._choose(server_type)
        if not self.left_types or (chosen and _speaks_for_itself(chosen.estimate)):
            return chosen
        # A job that has left its queue has no runs here yet, so its runs in the old queue stand in.
        seen_mib = (chosen.estimate.demand_mib or 0) if chosen else 0
        left = [each for each in map(self._choose, self.left_types) if each and each.estimate.predict_mib]
        largest = max(left, key=lambda each: each.estimate.predict_mib or 0, default=None)
        if largest is None or (largest.estimate.predict_mib or 0) < seen_mib:
            return chosen
        return Chosen(largest.basis, replace(largest.estimate, evidence=None, hot_mib=None))

    def _choose(self, server_type: str) -> Optional[Chosen]:
        sources = zip(_BASES, (self.knowledge, self.earlier, self.imported, self.pool, self.family))
        return stand_ins.choose(server_type, sources, self.min_runs, self.variant, is_harmless=self.is_harmless)

    def measured_on(self, server_type: str) -> Optional[Estimate]:
        """Return what a sidecar saw of the job on this server type, or else of the jobs that stand in for it."""
        for each in (self.knowledge, self.earlier, self.pool, self.family, self.site_prior):
            if each and (estimate := each.on(server_type)):
                return estimate
        return None


_BASES = (Basis.OWN, Basis.EARLIER, Basis.IMPORTED, Basis.POOL, Basis.FAMILY)  # of the sources in `_choose`
_NO_INPUTS = DecisionInputs()  # a copy is much quicker to make than a new one


def _speaks_for_itself(estimate: Estimate) -> bool:
    return bool(estimate.predict_mib or estimate.suspended or estimate.failed_mib or estimate.runs >= MIN_RUNS)


def needs_stand_ins(own: Optional[Knowledge], identity: Identity, actions: Actions, *, named: bool = False) -> bool:
    """Return whether the job's own runs are so few that the runs of similar jobs are worth looking up."""
    if _why_unlearnable(identity, named=named):
        return False
    if own is None or not own.estimates:
        return True
    return any(estimate.runs - estimate.cut_short < (actions.min_runs or MIN_RUNS) for estimate in own.estimates)


def _why_unlearnable(identity: Identity, *, named: bool) -> Optional[str]:
    if named and identity.unlearnable not in OPEN_ENDED:
        return None
    return identity.unlearnable


def build_inputs(
    request: Request,
    identity: Identity,
    actions: Actions,
    history: History,
    *,
    now: Optional[float],
    named: bool = False,
    nested: bool = False,
    draw: float = 1.0,
) -> DecisionInputs:
    """Gather the inputs of a decision.

    `named` says that the user or the policy named the signature, and `nested` that another job submits this one.
    """
    environment = dict(request.work.environment)
    own_variables = {} if nested else environment  # a job passes its variables on, but does not speak for others
    unlearnable = _why_unlearnable(identity, named=named)
    opted_out = identity.opted_out or environment.get(OPT_OUT_VARIABLE, "").lower() not in ("", *NO)
    asked_probe = Probe.parse(own_variables[PROBE_VARIABLE]) if PROBE_VARIABLE in own_variables else None
    rerun_text = identity.rerun or own_variables.get(RERUN_VARIABLE)
    reruns, no_reruns = None, DecisionInputs.no_reruns
    if actions.walltime == Walltime.PLANNED:
        barrier = _why_fixed(request, actions, opted_out=opted_out) or _why_no_signature(request, unlearnable)
        reruns, no_reruns = _reruns(request, rerun_text, barrier, probed=bool(asked_probe))
    has_signature = not _why_no_signature(request, unlearnable)
    from_prior = actions.starts_from_prior
    has_stand_ins = history.imported or history.earlier or history.pool or history.family
    borrows = has_stand_ins and has_signature and needs_stand_ins(history.knowledge, identity, actions, named=named)
    return changed(
        _NO_INPUTS,
        knowledge=history.knowledge if has_signature or asked_probe else None,
        floor_mib=identity.floor_mib,
        unlearnable=unlearnable,
        opted_out=opted_out,
        probe=asked_probe,
        reports=history.reports,
        draw=draw,
        imported=history.imported if borrows else None,
        input_mib=identity.input_mib,
        now=now,
        reruns=reruns,
        no_reruns=no_reruns,
        rerun_text=rerun_text,
        min_runs=actions.min_runs or MIN_RUNS,
        variant=history.variant,
        in_workflow=identity.in_workflow,
        lasting=identity.lasting,
        earlier=history.earlier if borrows else None,
        pool=history.pool if borrows and actions.shares_runs else None,
        family=history.family if borrows and actions.starts_from_family else None,
        user_prior=history.user_prior if from_prior else None,
        site_prior=history.site_prior if from_prior else None,
        may_go_below_demand=history.may_go_below_demand,
        node=history.node,
        left_types=history.left_types,
        is_harmless=not actions.ties_limit,
        guesses_for_all=from_prior,
    )


def _reruns(
    request: Request, said: Optional[str], barrier: Optional[str], *, probed: bool
) -> tuple[Optional[Reruns], str]:
    """Return the job's consent to a walltime plan, and the reason to give if there is none."""
    if barrier or probed or request.rerunnable is False:
        return None, barrier or "the job must not be requeued"
    try:
        return parse_reruns(said or ("yes" if request.rerunnable else "no")), DecisionInputs.no_reruns
    except ValueError as error:
        return None, f"its `rerun` cannot be read: {error}"


def _why_fixed(request: Request, actions: Actions, *, opted_out: bool) -> Optional[str]:
    """Return why the job keeps its request whatever is known of it, or None."""
    if opted_out and actions.allow_opt_out is not False:
        return OPTED_OUT
    fixed = request.keeps_request or request.not_understood or request.notation.why_fixed("reservation_mib")
    return fixed or _unfit_shape(request)


def _why_no_signature(request: Request, unlearnable: Optional[str]) -> Optional[str]:
    return "an interactive job can do anything" if request.interactive else unlearnable


def _takes_prior(request: Request, actions: Actions) -> bool:
    """Return whether a prior may size the job. The tag that protects a lowered job has to reach it."""
    return actions.starts_from_prior and (request.traits.tags_interactive_jobs or not request.interactive)


def _unfit_shape(request: Request) -> Optional[str]:
    """Return why a job that asks in this way cannot be measured whole, lowered or given more time, or None."""
    asked, options = request.resources, request.placement.options
    if options and "advance_reservation" in dict(options):
        return IN_ADVANCE_RESERVATION
    if (number(asked.hosts) or request.notation.least_hosts) > 1 and not request.traits.starts_on_every_host:
        return f"it runs on several hosts, and {request.traits.title} lets the sidecar measure only the first"
    if asked.reservation_mib in (UNKNOWN, UNLIMITED) and asked.memory_mib is None:
        return f"its reservation is {describe('reservation_mib', asked.reservation_mib)}"
    return None
