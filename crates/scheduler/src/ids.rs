//! Allocation ids and dynamic port offsets from a seed, so that the same seed gives the same plans.

use drover_model::Index;

pub(crate) struct SeededIds {
    seed: u64,
    id_counter: u64,
    draw_counter: u64,
}

impl SeededIds {
    pub(crate) fn new(seed: u64, start: Index) -> Self {
        let first = mix(seed ^ mix(start.0));
        Self { seed, id_counter: first, draw_counter: mix(first) }
    }

    /// The bits of a new id. The high half never repeats for one seed, and different seeds never give the same id.
    pub(crate) fn id(&mut self) -> u128 {
        self.id_counter = self.id_counter.wrapping_add(1);
        let high = mix(self.id_counter);
        u128::from(high) << 64 | u128::from(mix(high) ^ self.seed)
    }

    /// The bits of an id that sorts just after `earlier`, and whose eight-digit short form differs from it.
    pub(crate) fn id_after(&mut self, earlier: u128) -> u128 {
        const SHORT_STEP_MAX: u128 = 256;
        let id = self.id();
        let short = (earlier >> 96) + 1 + (id >> 96) % SHORT_STEP_MAX;
        short << 96 | id << 32 >> 32
    }

    pub(crate) fn draw(&mut self) -> u64 {
        self.draw_counter = self.draw_counter.wrapping_add(1);
        mix(self.draw_counter)
    }
}

/// SplitMix64's output function, which is one-to-one.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}
