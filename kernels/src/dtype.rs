//! Element types, at run time and at compile time.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

/// A boolean stored in one byte: zero is false.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Bool(pub u8);

mod sealed {
    pub trait Sealed {}
}

/// The Rust type of a [`DType`]'s elements.
pub trait Element: sealed::Sealed + Pod + PartialEq + fmt::Debug + Send + Sync {
    /// This type at run time.
    const DTYPE: DType;
}

macro_rules! dtypes {
    ($($variant:ident: $element:ty, $name:literal;)*) => {
        /// The type of a buffer's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("Elements are `", stringify!($element), "`.")] $variant,)*
        }

        impl DType {
            /// Every dtype. New ones are added at the end, so a position here is a stable code.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Bytes in one element.
            #[inline(always)]
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => size_of::<$element>(),)* }
            }

            /// The name used in messages, such as `bf16`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }

        $(
            impl sealed::Sealed for $element {}
            impl Element for $element {
                const DTYPE: DType = DType::$variant;
            }
        )*
    };
}

dtypes! {
    F32: f32, "fp32";
    F16: f16, "fp16";
    BF16: bf16, "bf16";
    F64: f64, "fp64";
    U8: u8, "u8";
    I8: i8, "i8";
    I16: i16, "i16";
    U32: u32, "u32";
    I32: i32, "i32";
    I64: i64, "i64";
    Bool: Bool, "bool";
}

impl DType {
    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        self.is_trainable() || matches!(self, Self::F64)
    }

    /// Whether the kernels compute on this type: fp32, fp16 or bf16.
    pub const fn is_trainable(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Evaluates an expression with a type name bound to the [`Element`] of a [`DType`].
///
/// ```
/// use zero_kernels::{DType, with_element};
///
/// assert_eq!(with_element!(DType::BF16, T => size_of::<T>()), 2);
/// ```
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!($dtype, $T => $body;
            F32 f32, F16 $crate::f16, BF16 $crate::bf16, F64 f64, U8 u8, I8 i8, I16 i16, U32 u32, I32 i32,
            I64 i64, Bool $crate::Bool)
    };
    ($dtype:expr, $T:ident => $body:expr; $($variant:ident $element:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $element;
                $body
            })*
            #[allow(unreachable_patterns)]
            other => unreachable!("`with_element` lists every dtype, but not {other}"),
        }
    };
}
