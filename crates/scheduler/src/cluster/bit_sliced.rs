//! One number for each node, indexed so that "which nodes have at least this much" tests 64 nodes per operation.

use super::{NodeSet, Slot};

/// A bit-sliced index: set `n` holds the nodes whose amount has bit `n`.
#[derive(Default)]
pub(super) struct BitSlicedIndex {
    slices: Vec<NodeSet>,
}

impl BitSlicedIndex {
    /// Changes a node's amount, which starts at zero.
    pub(super) fn change(&mut self, slot: Slot, from: u64, to: u64) {
        self.slices.resize_with(self.slices.len().max(width(to)), NodeSet::new);
        let mut flipped = from ^ to;
        while flipped != 0 {
            let slice = &mut self.slices[flipped.trailing_zeros() as usize];
            slice.grow(slot + 1);
            slice.toggle(slot);
            flipped &= flipped - 1;
        }
    }

    /// Takes the nodes with less than `amount` out of `nodes`.
    pub(super) fn keep_at_least(&self, amount: u64, nodes: &mut NodeSet) {
        if width(amount) > self.slices.len() {
            return nodes.clear();
        }
        // Going up from the lowest bit, `enough` compares the bits seen so far.
        let mut enough = nodes.clone();
        for (bit, slice) in self.slices.iter().enumerate().skip(amount.trailing_zeros() as usize) {
            if amount >> bit & 1 == 1 {
                enough.intersect_with(slice);
            } else {
                enough.union_with(slice);
            }
        }
        nodes.intersect_with(&enough);
    }
}

fn width(amount: u64) -> usize {
    (u64::BITS - amount.leading_zeros()) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keep_at_least_finds_exactly_the_nodes_with_enough() {
        let amounts: Vec<u64> = (0..200).map(|slot| slot * slot % 97).chain([u64::MAX]).collect();
        let mut index = BitSlicedIndex::default();
        for (slot, &amount) in amounts.iter().enumerate() {
            index.change(slot, 0, 1000);
            index.change(slot, 1000, amount);
        }
        for wanted in (0..130).chain([u64::MAX]) {
            let mut nodes: NodeSet = (0..amounts.len()).step_by(2).collect();
            index.keep_at_least(wanted, &mut nodes);
            let expected: Vec<_> = (0..amounts.len()).step_by(2).filter(|&slot| amounts[slot] >= wanted).collect();
            assert_eq!(nodes.ones().collect::<Vec<_>>(), expected, "at least {wanted}");
        }
    }
}
