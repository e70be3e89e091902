//! The shape of a token tree: draft tokens that branch, so that one step verifies several continuations.
//!
//! Each token attends only to its ancestors (tree attention), and takes the position after its parent's. Its key and
//! value are stored in the order of the rows, like those of a chain. So the accepted ones must be
//! [moved](crate::StateEdit::Move) to their positions afterwards.

use std::iter;

/// The most tokens in a tree.
pub const MAX_TREE_TOKENS: usize = 15;

/// The depth of each token, in depth-first order. A token of depth 1 follows the sequence's last token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TreeShape {
    depths: [u8; MAX_TREE_TOKENS],
    len: u8,
}

impl TreeShape {
    /// Returns `None` if there are too many depths, or if they are not those of a tree in depth-first order.
    pub fn new(depths: impl IntoIterator<Item = usize>) -> Option<Self> {
        let mut shape = Self::default();
        let mut previous = 0;
        for depth in depths {
            if !(1..=previous + 1).contains(&depth) {
                return None;
            }
            *shape.depths.get_mut(usize::from(shape.len))? = depth as u8;
            shape.len += 1;
            previous = depth;
        }
        Some(shape)
    }

    /// A tree without branches. It has at most [`MAX_TREE_TOKENS`], however many are asked for.
    pub fn chain(tokens: usize) -> Self {
        Self::new(1..=tokens.min(MAX_TREE_TOKENS)).unwrap_or_default()
    }

    /// The number of tokens.
    pub fn tokens(&self) -> usize {
        self.len.into()
    }

    /// The depth of the token at `index`.
    pub fn depth(&self, index: usize) -> usize {
        self.depths[index].into()
    }

    /// Whether no token has a sibling.
    pub fn is_chain(&self) -> bool {
        !(0..self.tokens()).any(|index| self.starts_branch(index))
    }

    /// Whether the token at `index` is not a child of the one just before it.
    pub fn starts_branch(&self, index: usize) -> bool {
        index > 0 && self.depth(index) <= self.depth(index - 1)
    }

    /// The children of the token at index `parent`, or else the tokens of depth 1.
    pub fn children(&self, parent: Option<usize>) -> impl Iterator<Item = usize> + use<> {
        let shape = *self;
        let (first, depth) = parent.map_or((0, 1), |parent| (parent + 1, shape.depth(parent) + 1));
        let descendants = (first..shape.tokens()).take_while(move |&index| shape.depth(index) >= depth);
        descendants.filter(move |&index| shape.depth(index) == depth)
    }

    /// The token at `index`, then its parent, and so on up to the token of depth 1.
    pub fn path_from(&self, index: usize) -> impl Iterator<Item = usize> + use<> {
        let shape = *self;
        let parent = move |&child: &usize| (0..child).rfind(|&earlier| shape.depth(earlier) < shape.depth(child));
        iter::successors(Some(index), parent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn depths_give_the_branches_and_the_paths() {
        let shape = TreeShape::new([1, 2, 3, 2, 3, 3, 1]).unwrap();
        assert_eq!(Vec::from_iter((0..7).filter(|&index| shape.starts_branch(index))), [3, 5, 6]);
        assert_eq!(Vec::from_iter(shape.path_from(5)), [5, 3, 0]);
        assert!(!shape.is_chain() && TreeShape::chain(15).is_chain());
        assert_eq!(
            [None, Some(0), Some(2)].map(|parent| Vec::from_iter(shape.children(parent))),
            [&[0, 6][..], &[1, 3], &[]]
        );
        assert_eq!([TreeShape::new([2]), TreeShape::new([1, 3]), TreeShape::new(1..=16)], [None; 3]);
    }
}
