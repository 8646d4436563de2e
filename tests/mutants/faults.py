"""Faults to plant in the library, each with the page or test that must catch it."""

from typing import NamedTuple


class Fault(NamedTuple):
    name: str
    module: str  # Under paperlib/, without its suffix.
    old: str
    new: str
    catcher: str  # A page under book/, or a test under tests/.


# fmt: off
FAULTS = [Fault(*row) for row in [
    ("a two-sided confidence bound", "bounds", "n - k + 1, alpha)", "n - k + 1, np.divide(alpha, 2))",
     "test_noise.py::test_the_bound_is_one_sided_and_finite_at_the_extremes"),
    ("Theorem 1 with σ for σ/2", "smoothing/noise", "self.sigma * ndtri(", "2 * self.sigma * ndtri(",
     "smoothing/theorem_1"),
    ("Theorem 2 with σ_U for λ", "smoothing/noise", "2 * self.half_width * np.maximum(", "2 * self.sigma * np.maximum(",
     "smoothing/theorem_2"),
    ("the uniform ℓ2 radius without √d", "smoothing/noise", "self.l1_radius(p) / math.sqrt(dim)", "self.l1_radius(p)",
     "test_certify.py::test_tilted_half_spaces_of_any_shape"),
    ("Lemma 1 with σ_U for λ", "smoothing/noise", "-np.abs(z), self.uniform.half_width", "-np.abs(z), self.sigma_u",
     "smoothing/lemma_1"),
    ("Lemma 2 as a normal of equal variance", "smoothing/noise", "np.where(_floats(z) <= 0, tail, 1 - tail)",
     "ndtr(_floats(z) / self.sigma)", "smoothing/lemma_2"),
    ("Lemma 3 as printed", "smoothing/noise", "-1.2 * (self.sigma_u / self.sigma) ** 4",
     "(3 * self.sigma**4 - 1.2 * self.sigma_u**4) / (self.sigma_n**2 + 1.5 * self.sigma_u**2) ** 2 - 3",
     "smoothing/lemma_3"),
    ("Eq. 2 with its KL reversed", "smoothing/losses", "_kl(log_mean, log_each)", "_kl(log_each, log_mean)",
     "smoothing/equation_2"),
    ("R_S with its KL reversed", "smoothing/losses", "_kl(log_anchor, other.log_softmax(-1))",
     "_kl(other.log_softmax(-1), log_anchor)", "smoothing/similarity"),
    ("a hybrid that predicts from one half", "smoothing/evidence",
     "np.where((labels == labels[0]).all(0), labels[0], ABSTAIN)", "labels.max(0)",
     "test_stopping.py::test_the_hybrid_rule"),
    ("a hybrid that certifies when its halves disagree", "smoothing/evidence",
     "label[((labels != label) & (labels != ABSTAIN)).any(0)] = ABSTAIN", "pass",
     "test_stopping.py::test_the_hybrid_rule"),
    ("all of α for each half", "smoothing/stopping",
     'self.alpha) / self.halves\n        looks =', 'self.alpha)\n        looks =',
     "test_certify.py::test_the_hybrid_splits_alpha"),
    ("all of α for each look", "smoothing/stopping", "(weights / weights.sum())", "(weights / weights)",
     "test_stopping.py::test_radii_are_too_large_at_most_alpha_of_the_time"),
    ("the class chosen on the estimation draws", "smoothing/sequential", "Purpose.SELECTION", "Purpose.ESTIMATION",
     "test_certify.py::test_no_draw_is_used_twice"),
    ("one block of noise used over and over", "smoothing/votes", ".index(noise.kind), k)", ".index(noise.kind), 0)",
     "test_certify.py::test_no_draw_is_used_twice"),
    ("noisy inputs clipped to [0, 1]", "smoothing/votes", "out=batch[filled : filled + take])",
     "out=batch[filled : filled + take]).clamp_(0, 1)", "test_certify.py::test_noisy_inputs_are_not_clipped"),
    ("noise added after rounding", "smoothing/votes", "torch.promote_types(inputs.dtype, evaluator.dtype)",
     "evaluator.dtype", "test_certify.py::test_noise_is_added_before_rounding"),
    ("a model left in training mode", "evaluator", "            model.eval()", "            pass",
     "test_evaluator.py::test_a_model_in_training_mode_is_evaluated_and_handed_back_unchanged"),
    ("NaN scores counted as votes", "evaluator", "if not self._finite:", "if False:",
     "test_evaluator.py::test_models_that_would_give_false_certificates_are_refused"),
    ("the same training noise at every step", "training", "_STEP, self.done)", "_STEP, 0)",
     "test_training.py::test_each_epoch_draws_fresh_unclipped_noise"),
    ("a table that gives up where one half is wrong", "smoothing/stopping", "rows[np.all([half.chosen",
     "rows[np.any([half.chosen", "test_tables.py::test_giving_up_on_wrong_answers_changes_no_score"),
    ("verdicts that ignore the seeds' spread", "smoothing/contrasts", "if seeds > 1:", "if False:",
     "test_tables.py::test_seeds_that_disagree_widen_the_interval"),
    ("an export that rounds to the nearest", "smoothing/logs", '"0.000001"), ROUND_FLOOR)', '"0.000001"))',
     "test_report.py::test_a_radius_just_below_a_round_number_stays_below"),
    ("a mean that is not subtracted", "importing/wrapper", "-mean / std", "0 * mean",
     "test_own_models.py::test_radii_are_in_pixels_whatever_the_normalisation"),
    ("a checkpoint that may run code", "importing/checkpoints", "weights_only=True", "weights_only=False",
     "test_own_models.py::test_a_checkpoint_never_runs_code"),
    ("Algorithm 1 with ≤", "abstention/neighbors", "distance < tau", "distance <= tau", "abstention/algorithm_1"),
    ("outliers deleted one by one", "abstention/neighbors", "separation(points, codes) >= sigma if",
     "np.array([all(np.linalg.norm(p - q) >= sigma for q in points[i:][codes[i:] != codes[i]])"
     " for i, p in enumerate(points)]) if", "abstention/algorithm_1"),
    ("an attack that ignores the right class's points", "abstention/attack", "a[:, right], s[right]",
     "a[:, :0], s[:0]", "test_attack.py::test_known_answers_along_an_axis"),
    ("Theorem 5.1 with c = 1", "abstention/subspaces", "np.e * n2 / spare", "1.0", "abstention/theorem_5_1"),
    ("Theorem 5.1 with its beta arguments swapped", "abstention/subspaces", "betainc((n2 - n3) / 2, n3 / 2,",
     "betainc(n3 / 2, (n2 - n3) / 2,", "abstention/theorem_5_1"),
    ("Theorem 5.2 with no κ", "abstention/subspaces", "if kappa == 1 or", "if True or", "abstention/theorem_5_2"),
    ("Eq. 1 with the anchor in its denominator", "abstention/losses", "scores.masked_fill(itself, -torch.inf)",
     "scores", "abstention/equation_1"),
    ("Eq. 1 with anchors that have no classmate", "abstention/losses", "classmates.any(1)", "itself.any(1)",
     "abstention/equation_1"),
    ("a learner with η = 0", "abstention/online", "np.exp(self.eta *", "np.exp(0 *", "abstention/theorem_6_2"),
    ("a learner with its sign flipped", "abstention/online", "(least - totals)", "(totals - least)",
     "abstention/theorem_6_2"),
    ("a learner that forgets a piece's length", "abstention/online", "height * np.diff(edges) *", "height *",
     "test_thresholds.py::test_draws_weigh_a_piece_by_its_length"),
    ("Corollary 6.3 with the average threshold", "abstention/online", "float(self.taus[chosen])",
     "float(self.taus.mean())", "abstention/corollary_6_3"),
]]
# fmt: on
