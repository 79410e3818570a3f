//! The macro that makes both forms of an operation, and their documentation, from one definition.

/// Defines operations that have one result. Each gets a form that returns a new tensor, and one that writes into the
/// caller's. The body is given the [`Call`](super::call::Call) under the name of its first parameter.
///
/// `errors` completes the sentence "It fails if ...". `example` lists some tensors, the arguments, and what they give.
/// Operations in a submodule of `ops` start with its path, as in `in "blas::";`.
macro_rules! operations {
    (#$($rest:tt)*) => { $crate::ops::define::operations! { in ""; #$($rest)* } };
    (in $module:literal; $(
        $(#[doc = $doc:literal])*
        #[errors = $errors:expr]
        #[example($($tensor:ident = $values:tt as $shape:tt),*; $arguments:tt -> $type:ident $gives:tt as $sizes:tt)]
        fn $name:ident, $into:ident($call:ident $(, $parameter:ident: $kind:ty)* $(,)?) $body:block
    )*) => {$(
        $(#[doc = $doc])*
        #[doc = $crate::ops::define::errors_and_example!(
            $errors; $($tensor = $values as $shape),*; $type $gives as $sizes;
            "let result = ops::", $module, stringify!($name), "(&cpu, ", $crate::ops::define::listed!$arguments, ")?;"
        )]
        pub fn $name<'a>(device: &$crate::Device $(, $parameter: $kind)*) -> $crate::Result<$crate::SharedTensor> {
            let mut result = $crate::SharedTensor::new($crate::DType::F32, &[]);
            $into(device $(, $parameter)*, &mut result)?;
            Ok(result)
        }

        #[doc = concat!("[`", stringify!($name), "()`], written [into](crate::ops#results) `result`.")]
        #[doc = $crate::ops::define::errors_and_example!(
            $errors; $($tensor = $values as $shape),*; $type $gives as $sizes;
            "let mut result = SharedTensor::new(tenstow::DType::F32, &[]);\n",
            "ops::", $module, stringify!($into), "(&cpu, ", $crate::ops::define::listed!$arguments, ", &mut result)?;"
        )]
        pub fn $into<'a, 'r>(
            device: &$crate::Device,
            $($parameter: $kind,)*
            result: impl Into<$crate::Output<'r>>,
        ) -> $crate::Result<()> {
            $crate::ops::call::Call::make(stringify!($name), device, [result.into()], |$call| $body)
        }
    )*};
}

/// The text of an example's arguments.
macro_rules! listed {
    ($first:expr $(, $rest:expr)*) => { concat!(stringify!($first) $(, ", ", stringify!($rest))*) };
}

/// The text of an example's check on its result's shape.
macro_rules! has_shape {
    () => { "assert!(result.shape().is_empty());" };
    ($($size:literal),+) => {
        concat!("assert_eq!(result.shape(), [", $crate::ops::define::listed!($($size),+), "]);")
    };
}

/// The end of an operation's documentation. The last arguments are the text of the call.
macro_rules! errors_and_example {
    (
        $errors:expr; $($tensor:ident = $values:tt as $shape:tt),*; $type:ident $gives:tt as $sizes:tt;
        $($call:expr),*
    ) => {
        concat!(
            "\n# Errors\n\nIt fails if ", $errors, ", and [as any operation may](crate::ops#errors).\n\n",
            "# Examples\n\n```\nuse tenstow::{Device, SharedTensor, ops};\n\nlet cpu = Device::cpu();\n",
            $(
                "let ", stringify!($tensor), " = SharedTensor::from_slice(&cpu, &", stringify!($values), ", &",
                stringify!($shape), ")?;\n",
            )*
            $($call,)*
            "\n", $crate::ops::define::has_shape!$sizes, "\n",
            "assert_eq!(result.read(&cpu)?.as_slice::<", stringify!($type), ">()?, ", stringify!($gives), ");\n",
            "# Ok::<(), tenstow::Error>(())\n```"
        )
    };
}

pub(super) use {errors_and_example, has_shape, listed, operations};
