//! A register of a whole warp, sets of lanes, and functions that apply to every lane.

use std::ops::{Deref, DerefMut};

use super::WARP;
use crate::simd::vectorised;

/// A set of lanes, with lane 0 in the lowest bit.
pub(super) type Mask = u32;

/// The lanes of `mask`, in order.
#[inline(always)]
pub(super) fn each(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize % WARP);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(super) struct Lanes(pub [u64; WARP]);

impl Deref for Lanes {
    type Target = [u64; WARP];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Lanes {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl Lanes {
    #[inline(always)]
    pub fn splat(value: u64) -> Self {
        Self([value; WARP])
    }

    #[inline(always)]
    pub fn from_fn(mut value: impl FnMut(usize) -> u64) -> Self {
        let mut lanes = Self::default();
        for lane in 0..WARP {
            lanes[lane] = value(lane);
        }
        lanes
    }

    /// The lanes whose values pass `test`.
    #[inline(always)]
    pub fn mask(&self, test: impl Fn(u64) -> bool) -> Mask {
        let mut mask = 0;
        for lane in 0..WARP {
            mask |= u64::from(test(self[lane])) << lane;
        }
        mask as Mask
    }

    /// Takes the lanes of `mask` from `values`.
    #[inline(always)]
    pub fn assign(&mut self, mask: Mask, values: &Self) {
        if mask == Mask::MAX {
            *self = *values;
            return;
        }
        for lane in 0..WARP {
            let taken = (u64::from(mask) >> lane & 1).wrapping_neg();
            self[lane] = values[lane] & taken | self[lane] & !taken;
        }
    }
}

trait Code: Sync {
    fn one(&self, a: u64, b: u64, c: u64) -> u64;
    fn all(&self, results: &mut Lanes, a: &Lanes, b: &Lanes, c: &Lanes);
}

impl<F: Fn(u64, u64, u64) -> u64 + Sync> Code for F {
    fn one(&self, a: u64, b: u64, c: u64) -> u64 {
        self(a, b, c)
    }

    fn all(&self, results: &mut Lanes, a: &Lanes, b: &Lanes, c: &Lanes) {
        vectorised(
            #[inline(always)]
            move || {
                *results = Lanes::from_fn(
                    #[inline(always)]
                    |lane| self(a[lane], b[lane], c[lane]),
                )
            },
        );
    }
}

/// Arithmetic on up to three registers. It must accept any bits, since idle lanes are computed too.
#[derive(Clone, Copy)]
pub(super) struct Function {
    code: &'static dyn Code,
    pub sources: u8,
}

impl Function {
    /// Nearly all closures capture nothing, and so take no memory.
    fn new(sources: u8, code: impl Code + 'static) -> Self {
        Self { code: Box::leak(Box::new(code)), sources }
    }

    pub fn one(self, a: u64, b: u64, c: u64) -> u64 {
        self.code.one(a, b, c)
    }

    #[inline(always)]
    pub fn all(self, results: &mut Lanes, [a, b, c]: [&Lanes; 3]) {
        self.code.all(results, a, b, c);
    }
}

pub(super) fn unary(code: impl Fn(u64) -> u64 + Sync + 'static) -> Function {
    Function::new(1, move |a: u64, _: u64, _: u64| code(a))
}

pub(super) fn binary(code: impl Fn(u64, u64) -> u64 + Sync + 'static) -> Function {
    Function::new(2, move |a: u64, b: u64, _: u64| code(a, b))
}

pub(super) fn ternary(code: impl Fn(u64, u64, u64) -> u64 + Sync + 'static) -> Function {
    Function::new(3, code)
}
