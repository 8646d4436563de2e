"""The density ∝ exp(−η·L) of a step function L, with updates and queries in logarithmic time.

The pieces of L are the leaves of an AVL tree. A leaf stores the step of L at its left edge, not the value of L, so
adding a step changes one leaf and its ancestors. Weights are stored as logarithms, so none underflows.
"""

import math
from array import array

import numpy as np

from paperlib.utils.typing import FloatArray

_ROOT = 0


class StepDensity:
    """The density ∝ exp(−`eta`·L) on (0, `high`]. L starts at 0, and is constant on left-open intervals.

    A node is an index into flat arrays, because one object per node makes garbage collection slow down a long run.
    It covers an interval: one piece if its height is 0, and otherwise the union of its children's intervals.
    """

    def __init__(self, high: float, eta: float) -> None:
        self.high = high
        self.eta = eta
        self._heights = array("b")
        self._step_sums = array("d")  # Of the steps at the left edges of the node's pieces.
        self._log_weights = array("d")  # log ∫ exp(−η·L) over the node's interval, where L omits earlier steps.
        # These four are unused at a leaf.
        self._left_children = array("i")
        self._right_children = array("i")
        self._splits = array("d")  # The edge between the two children.
        self._left_probabilities = array("d")  # The probability of the left child, given the node.
        self._append_leaf(high, 0.0)

    @property
    def log_weight(self) -> float:
        """The logarithm of the normalizing constant ∫ exp(−η·L)."""
        return self._log_weights[_ROOT]

    def add_step(self, position: float, step: float) -> None:
        """Add `step` to L on (`position`, `high`], for 0 ≤ `position` < `high`."""
        path = []
        node = _ROOT
        low = 0.0
        high = self.high
        while self._heights[node]:
            path.append(node)
            split = self._splits[node]
            if position < split:
                high = split
                node = self._left_children[node]
            else:
                low = split
                node = self._right_children[node]
        if position == low:
            self._step_sums[node] += step
            self._log_weights[node] = math.log(high - low) - self.eta * self._step_sums[node]
        else:
            left = self._append_leaf(position - low, self._step_sums[node])
            right = self._append_leaf(high - position, step)
            self._set_children(node, left, position, right)
            has_grown = True
            while path and has_grown:
                has_grown = self._rebalance(path.pop())
        for ancestor in reversed(path):
            self._update_weight(ancestor)

    def compute_tail_probability(self, position: float) -> float:
        """Return the probability of (`position`, `high`], for 0 ≤ `position` < `high`."""
        tail_probability = 0.0
        node_probability = 1.0
        node = _ROOT
        low = 0.0
        high = self.high
        while self._heights[node]:
            split = self._splits[node]
            left_probability = self._left_probabilities[node]
            if position < split:
                tail_probability += node_probability * (1 - left_probability)
                node_probability *= left_probability
                high = split
                node = self._left_children[node]
            else:
                node_probability *= 1 - left_probability
                low = split
                node = self._right_children[node]
        return tail_probability + node_probability * ((high - position) / (high - low))

    def find_piece(self, quantile: float) -> tuple[float, float]:
        """Return the edges of the first piece at which the cumulative probability reaches `quantile`, in (0, 1]."""
        node = _ROOT
        low = 0.0
        high = self.high
        while self._heights[node]:
            left_probability = self._left_probabilities[node]
            if quantile <= left_probability:
                quantile /= left_probability
                high = self._splits[node]
                node = self._left_children[node]
            else:
                quantile = (quantile - left_probability) / (1 - left_probability)
                low = self._splits[node]
                node = self._right_children[node]
        return low, high

    def list_pieces(self) -> tuple[FloatArray, FloatArray]:
        """Return `edges` and `values`, in linear time. L is values[k] on (edges[k], edges[k + 1]]."""
        edges = [0.0]
        values = []
        stack = [(_ROOT, self.high, 0.0)]
        while stack:
            node, high, earlier_steps = stack.pop()
            if self._heights[node]:
                left = self._left_children[node]
                stack.append((self._right_children[node], high, earlier_steps + self._step_sums[left]))
                stack.append((left, self._splits[node], earlier_steps))
            else:
                edges.append(high)
                values.append(earlier_steps + self._step_sums[node])
        return np.array(edges), np.array(values)

    def _append_leaf(self, length: float, step: float) -> int:
        self._heights.append(0)
        self._step_sums.append(step)
        self._log_weights.append(math.log(length) - self.eta * step)
        self._left_children.append(-1)
        self._right_children.append(-1)
        self._splits.append(math.nan)
        self._left_probabilities.append(math.nan)
        return len(self._heights) - 1

    def _set_children(self, node: int, left: int, split: float, right: int) -> None:
        self._left_children[node] = left
        self._splits[node] = split
        self._right_children[node] = right
        self._heights[node] = 1 + max(self._heights[left], self._heights[right])
        self._update_weight(node)

    def _update_weight(self, node: int) -> None:
        """Recompute the step sum, the weight and the left probability of `node` from its children."""
        left = self._left_children[node]
        right = self._right_children[node]
        left_step_sum = self._step_sums[left]
        self._step_sums[node] = left_step_sum + self._step_sums[right]
        left_log_weight = self._log_weights[left]
        right_log_weight = self._log_weights[right] - self.eta * left_step_sum
        # The ratio is of the smaller weight to the larger, so that it cannot overflow.
        if right_log_weight <= left_log_weight:
            ratio = math.exp(right_log_weight - left_log_weight)
            self._log_weights[node] = left_log_weight + math.log1p(ratio)
            self._left_probabilities[node] = 1 / (1 + ratio)
        else:
            ratio = math.exp(left_log_weight - right_log_weight)
            self._log_weights[node] = right_log_weight + math.log1p(ratio)
            self._left_probabilities[node] = ratio / (1 + ratio)

    def _rebalance(self, node: int) -> bool:
        """Update `node` after a child grew taller, rotating if needed. Return whether `node` grew taller too."""
        previous_height = self._heights[node]
        left = self._left_children[node]
        right = self._right_children[node]
        imbalance = self._heights[left] - self._heights[right]
        if imbalance > 1:
            if self._heights[self._right_children[left]] > self._heights[self._left_children[left]]:
                self._rotate_left(left)
            self._rotate_right(node)
        elif imbalance < -1:
            if self._heights[self._left_children[right]] > self._heights[self._right_children[right]]:
                self._rotate_right(right)
            self._rotate_left(node)
        else:
            self._set_children(node, left, self._splits[node], right)
        return self._heights[node] > previous_height

    def _rotate_left(self, node: int) -> None:
        """Turn (a, (b, c)) into ((a, b), c). `node` stays on top, so its parent needs no change."""
        child = self._right_children[node]
        split = self._splits[child]
        right = self._right_children[child]
        self._set_children(child, self._left_children[node], self._splits[node], self._left_children[child])
        self._set_children(node, child, split, right)

    def _rotate_right(self, node: int) -> None:
        """Turn ((a, b), c) into (a, (b, c)). `node` stays on top, so its parent needs no change."""
        child = self._left_children[node]
        left = self._left_children[child]
        split = self._splits[child]
        self._set_children(child, self._right_children[child], self._splits[node], self._right_children[node])
        self._set_children(node, left, split, child)
