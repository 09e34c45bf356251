//! What names a parameter, in errors as everywhere else.

/// A parameter's position in the list that declared it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ParamId(pub(crate) usize);

impl ParamId {
    /// The parameter at `index`.
    pub const fn new(index: usize) -> Self {
        Self(index)
    }

    /// The position.
    pub const fn index(self) -> usize {
        self.0
    }
}
