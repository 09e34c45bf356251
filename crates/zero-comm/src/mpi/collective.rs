//! A member's place in one collective.

use std::sync::Arc;

use crate::tag::Tag;
use crate::tree::Layout;

pub(super) struct Collective {
    pub layout: Arc<Layout>,
    pub me: usize,
    pub tag: Tag,
}

impl Collective {
    pub fn neighbours(&self) -> Vec<usize> {
        self.layout.neighbours(self.me)
    }

    /// The neighbours that relay to this member.
    pub fn gateways(&self) -> Vec<usize> {
        self.neighbours().into_iter().filter(|&other| self.layout.is_gateway(other)).collect()
    }

    /// The neighbours that this member relays to.
    pub fn relayed_to(&self) -> Vec<usize> {
        if self.layout.is_gateway(self.me) { self.neighbours() } else { Vec::new() }
    }
}
