//! Lets an op write some of a segment's buffers while it reads the others.

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
};

/// Moves the items at these indices out of their owner while `work` runs. An index of `None` gives a default item.
///
/// They are put back after a panic too, since the engine goes on using the same segment.
pub(crate) fn lend<Item: Default, Owner: AsMut<[Item]>, const N: usize>(
    owner: &mut Owner,
    indices: [Option<usize>; N],
    work: impl FnOnce(&mut Owner, &mut [Item; N]),
) {
    let mut items = indices.map(|index| index.map(|index| mem::take(&mut owner.as_mut()[index])).unwrap_or_default());
    let outcome = catch_unwind(AssertUnwindSafe(|| work(owner, &mut items)));
    for (index, item) in indices.into_iter().zip(items) {
        if let Some(index) = index {
            owner.as_mut()[index] = item;
        }
    }
    outcome.unwrap_or_else(|panic| resume_unwind(panic));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_lent_comes_back_after_a_panic() {
        let mut owner = vec![1, 2, 3];
        let work = |_: &mut Vec<i32>, items: &mut [i32; 3]| {
            items[0] += 10;
            panic!("on purpose");
        };
        assert!(catch_unwind(AssertUnwindSafe(|| lend(&mut owner, [Some(2), None, Some(0)], work))).is_err());
        assert_eq!(owner, [1, 2, 13]);
    }
}
