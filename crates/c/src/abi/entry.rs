//! Makes the function pointers of the API's table. The compiler checks each against the type that `ort-sys` declares.

use std::any::Any;
use std::mem::{MaybeUninit, transmute, zeroed};
use std::panic::{AssertUnwindSafe, catch_unwind};

use ort_sys::{OrtErrorCode, OrtStatusPtr};

use super::results::Returned;
use super::{FromC, Out, ToC};
use crate::status::{Result, Status};

/// A type that stands for an entry's name, since a function pointer can hold no data.
pub trait Named {
    const NAME: &str;
}

/// The pointer for the entry `N`, which calls `function`.
///
/// The function takes the entry's arguments, each as a type that is [`FromC`]. If the entry's last argument is for a
/// result, the function may return that instead.
pub const fn serve<N, Slot, Form, F: Serves<N, Slot, Form> + Copy>(_function: F) -> Slot {
    assert!(size_of::<F>() == 0, "an entry is a function, or a closure that captures nothing");
    F::POINTER
}

/// The pointer for the entry `N`, which fails with "not implemented".
pub const fn missing<N: Named, Slot: Refuses<N>>() -> Slot {
    Slot::POINTER
}

/// A function that can be called through a `Slot`. `Form` only tells the implementations apart.
pub trait Serves<N, Slot, Form> {
    const POINTER: Slot;
}

pub trait Refuses<N> {
    const POINTER: Self;
}

/// Calls `work`, and turns its error or its panic into what the entry returns.
pub fn guarded<R: Returned>(work: impl FnOnce() -> Result<R>) -> R {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(from_panic(&*panic))).unwrap_or_else(R::failure)
}

fn from_panic(panic: &(dyn Any + Send)) -> Status {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    Status::new(OrtErrorCode::ORT_RUNTIME_EXCEPTION, format_args!("a bug in Tenstow: {}", text.unwrap_or("no message")))
}

/// Converts the arguments of one call in their order, so that a fault can say which it is in.
struct Arguments {
    entry: &'static str,
    taken: usize,
}

impl Arguments {
    /// # Safety
    /// As for [`FromC::from_c`].
    unsafe fn next<C, T: FromC<C>>(&mut self, raw: T::Raw) -> Result<T> {
        self.taken += 1;
        // SAFETY: the contract is the same.
        unsafe { T::from_c(raw) }.map_err(|fault| self.refusal(fault))
    }

    #[cold]
    fn refusal(&self, fault: &str) -> Status {
        Status::invalid(format_args!("argument {} of {} {fault}", self.taken, self.entry))
    }
}

/// The form of a function that takes all the entry's arguments.
pub struct Direct;
/// The form of a function that returns what the entry's last argument points at.
pub struct Returning;

macro_rules! arities {
    ($(($($raw:ident $C:ident $A:ident),*))*) => {$(
        impl<N: Named, R: Returned, T: ToC<R>, F: Fn($($A),*) -> T, $($C, $A: FromC<$C>),*>
            Serves<N, unsafe extern "system" fn($($C),*) -> R, (Direct, T, $($A,)*)> for F
        {
            const POINTER: unsafe extern "system" fn($($C),*) -> R = {
                unsafe extern "system" fn call<N: Named, R: Returned, T: ToC<R>, F: Fn($($A),*) -> T, $($C, $A: FromC<$C>),*>(
                    $($raw: $A::Raw),*
                ) -> R {
                    let _arguments = &mut Arguments { entry: N::NAME, taken: 0 };
                    // SAFETY: `serve` was given an `F`, which has no size. The arguments are as the caller promises.
                    guarded(|| unsafe { Ok(zeroed::<F>()($(_arguments.next::<$C, $A>($raw)?),*).to_c()) })
                }
                // SAFETY: each raw type has the ABI of the declared one.
                unsafe { transmute::<*const (), _>(call::<N, R, T, F, $($C, $A),*> as *const ()) }
            };
        }

        impl<N: Named, O, T: ToC<O>, F: Fn($($A),*) -> Result<T>, $($C, $A: FromC<$C>),*>
            Serves<N, unsafe extern "system" fn($($C,)* *mut O) -> OrtStatusPtr, (Returning, T, $($A,)*)> for F
        {
            const POINTER: unsafe extern "system" fn($($C,)* *mut O) -> OrtStatusPtr = {
                unsafe extern "system" fn call<N: Named, O, T: ToC<O>, F: Fn($($A),*) -> Result<T>, $($C, $A: FromC<$C>),*>(
                    $($raw: $A::Raw,)* out: *mut O
                ) -> OrtStatusPtr {
                    let arguments = &mut Arguments { entry: N::NAME, taken: 0 };
                    // SAFETY: as above.
                    guarded(|| unsafe {
                        $(let $raw = arguments.next::<$C, $A>($raw)?;)*
                        arguments.next::<*mut O, Out<O>>(out)?.set(zeroed::<F>()($($raw),*)?);
                        Ok(OrtStatusPtr::default())
                    })
                }
                // SAFETY: as above.
                unsafe { transmute::<*const (), _>(call::<N, O, T, F, $($C, $A),*> as *const ()) }
            };
        }

        impl<N: Named, R: Returned, $($C),*> Refuses<N> for unsafe extern "system" fn($($C),*) -> R {
            const POINTER: Self = {
                extern "system" fn refuse<N: Named, R: Returned, $($C),*>($(_: MaybeUninit<$C>),*) -> R {
                    R::failure(Status::not_implemented(N::NAME))
                }
                // SAFETY: `MaybeUninit` has the ABI of what it holds.
                unsafe { transmute::<*const (), Self>(refuse::<N, R, $($C),*> as *const ()) }
            };
        }
    )*};
}

arities! {
    ()
    (a Ca A)
    (a Ca A, b Cb B)
    (a Ca A, b Cb B, c Cc C)
    (a Ca A, b Cb B, c Cc C, d Cd D)
    (a Ca A, b Cb B, c Cc C, d Cd D, e Ce E)
    (a Ca A, b Cb B, c Cc C, d Cd D, e Ce E, g Cg G)
    (a Ca A, b Cb B, c Cc C, d Cd D, e Ce E, g Cg G, h Ch H)
    (a Ca A, b Cb B, c Cc C, d Cd D, e Ce E, g Cg G, h Ch H, i Ci I)
    (a Ca A, b Cb B, c Cc C, d Cd D, e Ce E, g Cg G, h Ch H, i Ci I, j Cj J)
    (a Ca A, b Cb B, c Cc C, d Cd D, e Ce E, g Cg G, h Ch H, i Ci I, j Cj J, k Ck K)
    (a Ca A, b Cb B, c Cc C, d Cd D, e Ce E, g Cg G, h Ch H, i Ci I, j Cj J, k Ck K, l Cl L, m Cm M)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::{code, message};

    #[test]
    fn a_panic_becomes_a_status() {
        crate::abi::named!("Entry");
        let entry: unsafe extern "system" fn(usize) -> OrtStatusPtr =
            serve::<Name, _, _, _>(|index: usize| -> Result { panic!("at {index}") });
        // SAFETY: the entry takes no pointer, and returns a status of its own making.
        let status = unsafe { Option::<Box<Status>>::from_c(entry(7).0) }.unwrap();
        assert_eq!(code(status.as_deref()), OrtErrorCode::ORT_RUNTIME_EXCEPTION);
        assert_eq!(message(status.as_deref()), c"a bug in Tenstow: at 7");
    }
}
