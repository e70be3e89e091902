//! A tree of draft tokens as it grows, with its likeliest tokens first.

use tokenmill_core::TreeShape;

use crate::step::Draft;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Node {
    pub token: u32,
    /// The index of its parent, or `None` if it follows the sequence's last token.
    pub parent: Option<usize>,
}

/// Nodes in the order in which they were added. Each comes after its parent, so any first few of them are a tree too.
#[derive(Clone, Default)]
pub(in crate::speculative) struct GrowingTree {
    nodes: Vec<Node>,
}

impl GrowingTree {
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub(super) fn push(&mut self, node: Node) {
        self.nodes.push(node);
    }

    /// The index of the node that was added last.
    pub(super) fn newest(&self) -> Option<usize> {
        self.nodes.len().checked_sub(1)
    }

    pub(super) fn truncate(&mut self, len: usize) {
        self.nodes.truncate(len);
    }

    pub(super) fn find(&self, node: Node) -> Option<usize> {
        self.nodes.iter().position(|&other| other == node)
    }

    /// The tokens from the first level down to a node.
    pub(super) fn path_to(&self, node: Option<usize>) -> Vec<u32> {
        let ancestors = std::iter::successors(node, |&index| self.nodes[index].parent);
        let mut path = Vec::from_iter(ancestors.map(|index| self.nodes[index].token));
        path.reverse();
        path
    }

    /// The draft of its first `count` nodes. The likeliest path comes first, since its keys and values need no moving.
    pub fn likeliest(&self, count: usize) -> Draft {
        let nodes = &self.nodes[..count];
        let children = |parent: Option<usize>, depth: usize| {
            (0..count).rev().filter(move |&index| nodes[index].parent == parent).map(move |index| (index, depth))
        };
        let mut stack = Vec::from_iter(children(None, 1));
        let (mut tokens, mut depths) = (Vec::new(), Vec::new());
        while let Some((index, depth)) = stack.pop() {
            tokens.push(nodes[index].token);
            depths.push(depth);
            stack.extend(children(Some(index), depth + 1));
        }
        TreeShape::new(depths).map(|shape| Draft { tokens, shape }).unwrap_or_default()
    }
}
