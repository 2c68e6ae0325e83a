//! Turns the words that a C caller passed into the typed parameters of a handler.
//!
//! [`In`] and [`Out`] come only from a call's arguments, which `um_standin_call` requires to be
//! null or valid as `cuda.h` describes them.

use std::ffi::CStr;

use super::{Driver, Outcome};
use crate::Code;

pub(super) trait Param {
    /// The bits of the word that the caller set.
    const MASK: u64 = u64::MAX;

    fn from_word(word: u64) -> Self;
}

macro_rules! integers {
    ($($int:ty),*) => {$(
        impl Param for $int {
            const MASK: u64 = u64::MAX >> (64 - <$int>::BITS);

            fn from_word(word: u64) -> Self {
                word as Self
            }
        }
    )*};
}
integers!(u32, i32, u64);

/// `CUmemLocation`
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Location {
    pub kind: u32,
    pub id: i32,
}

impl Location {
    pub const DEVICE: u32 = 1;
    pub const HOST: u32 = 2;
    pub const HOST_NUMA: u32 = 3;
    pub const HOST_NUMA_CURRENT: u32 = 4;

    pub fn word(self) -> u64 {
        u64::from(self.kind) | u64::from(self.id as u32) << 32
    }
}

impl Param for Location {
    fn from_word(word: u64) -> Self {
        Self { kind: word as u32, id: (word >> 32) as i32 }
    }
}

/// A pointer that the driver reads.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(super) struct In<T>(*const T);

impl<T> Param for In<T> {
    fn from_word(word: u64) -> Self {
        Self(word as *const T)
    }
}

impl<T: Copy> In<T> {
    pub fn at(self, index: u64) -> Outcome<T> {
        if self.0.is_null() {
            return Err(Code::INVALID_VALUE);
        }
        // SAFETY: see the module's comment; handlers index only as far as the caller's count.
        Ok(unsafe { self.0.add(index as usize).read_unaligned() })
    }

    pub fn cast<U>(self) -> In<U> {
        In(self.0.cast())
    }

    pub fn list(self, count: u64) -> Outcome<Vec<T>> {
        (0..count).map(|index| self.at(index)).collect()
    }
}

impl In<u8> {
    pub fn text(self) -> Outcome<String> {
        self.at(0)?;
        // SAFETY: see the module's comment; it is not null.
        Ok(unsafe { CStr::from_ptr(self.0.cast()) }.to_string_lossy().into_owned())
    }
}

/// A pointer that the driver writes.
#[derive(Clone, Copy)]
pub(super) struct Out<T>(*mut T);

impl<T> Param for Out<T> {
    fn from_word(word: u64) -> Self {
        Self(word as *mut T)
    }
}

impl<T> Out<T> {
    pub fn put(&self, value: T) -> Outcome {
        self.put_at(0, value)
    }

    pub fn put_at(&self, index: u64, value: T) -> Outcome {
        if self.0.is_null() {
            return Err(Code::INVALID_VALUE);
        }
        // SAFETY: see the module's comment; handlers index only as far as the caller's count.
        unsafe { self.0.add(index as usize).write_unaligned(value) };
        Ok(())
    }

    pub fn cast<U>(self) -> Out<U> {
        Out(self.0.cast())
    }
}

impl Out<u8> {
    pub fn put_text(self, text: &str, capacity: u64) -> Outcome {
        let room = capacity.checked_sub(1).ok_or(Code::INVALID_VALUE)?;
        let bytes = text.bytes().take(room as usize).chain([0]);
        bytes.zip(0..).try_for_each(|(byte, index)| self.put_at(index, byte))
    }
}

/// A function that takes the driver and the parameters `P`.
pub(super) trait Handler<P>: Send + Sync + 'static {
    fn masks() -> Vec<u64>;
    fn run(&self, driver: &mut Driver, words: &[u64]) -> Outcome;
}

macro_rules! handlers {
    () => { handlers!(@one); };
    (@one $($param:ident)*) => {
        impl<Function, $($param: Param),*> Handler<($($param,)*)> for Function
        where
            Function: Fn(&mut Driver, $($param),*) -> Outcome + Send + Sync + 'static,
        {
            fn masks() -> Vec<u64> {
                vec![$($param::MASK),*]
            }

            fn run(&self, driver: &mut Driver, words: &[u64]) -> Outcome {
                let mut _words = words.iter();
                self(driver, $($param::from_word(*_words.next().expect("a word a parameter"))),*)
            }
        }
    };
    ($first:ident $($rest:ident)*) => {
        handlers!(@one $first $($rest)*);
        handlers!($($rest)*);
    };
}
handlers!(A B C D E F G H I J K L);
