//! A small call of each eager operation.

use tenstow::ops::{self, Window, blas};
use tenstow::{DType, Device, Result, SharedTensor};

/// A call that writes into, or updates, the tensor that it is given.
pub type Call<'a> = &'a dyn Fn(&mut SharedTensor) -> Result<()>;

/// Gives `visit` each operation's name, a call of it on floats of `dtype`, and a tensor for the result.
pub fn for_each(device: &Device, dtype: DType, mut visit: impl FnMut(&str, Call<'_>, SharedTensor)) {
    let whole = SharedTensor::from_slice(device, &[1i64, 0, 1, 1], &[2, 2]).unwrap();
    let [x, flags] = [dtype, DType::Bool].map(|dtype| ops::cast(device, &whole, dtype).unwrap());
    let (x, window) = (&x, &Window::default().padding(&[1, 0], &[0, 1]));
    let [row, image] = [&[4][..], &[1, 1, 2, 2]].map(|shape| move || x.view().reshape(shape).unwrap());

    // No operation may be missing from the list.
    let api = include_str!("../../../../api/rust.txt").lines().filter(|line| line.starts_with("ops::"));
    let functions = api.filter_map(|line| line.split_once(": pub fn ")?.0.rsplit("::").next());
    let mut missing: Vec<_> = functions.filter(|name| !["View", "Window", "swap"].contains(name)).collect();
    let mut each = |name: &str, call: Call<'_>| {
        let plain = name.trim_end_matches("_into");
        missing.retain(|other| other.trim_end_matches("_into") != plain);
        if dtype != DType::F64 || !["conv", "max_pool", "mean_pool", "lrn"].contains(&plain) {
            visit(plain, call, ops::neg(device, x).unwrap());
        }
    };
    macro_rules! calls {
        ($module:ident: $($($name:ident)+: $arguments:tt;)+) => {$($(calls!(@one $module $name $arguments);)+)+};
        (@one $module:ident $name:ident [$($argument:expr),+]) => {
            each(stringify!($name), &|result| $module::$name(device, $($argument,)+ result))
        };
    }
    calls! { ops:
        neg_into abs_into sign_into floor_into ceil_into round_into sqrt_into exp_into log_into sin_into cos_into: [x];
        erf_into tanh_into sigmoid_into softplus_into gelu_into silu_into relu_into: [x];
        add_into sub_into mul_into div_into rem_into pow_into minimum_into maximum_into: [x, 2];
        equal_into not_equal_into less_into less_or_equal_into greater_into greater_or_equal_into matmul_into: [x, x];
        not_into: [&flags];
        and_into or_into xor_into: [&flags, true];
        choose_into: [&flags, x, 0];
        cast_into: [x, DType::I32];
        dropout_into: [x, 0.5, 1];
        sum_into mean_into max_into min_into: [x, &[0]];
        sum_keepdim_into mean_keepdim_into max_keepdim_into min_keepdim_into: [x, &[0]];
        argmax_into argmax_keepdim_into softmax_into log_softmax_into: [x, 0];
        layer_norm_into: [x, 1, x, 0, 1e-5];
        lrn_into: [image(), 3, 1.0, 0.75, 1.0];
        conv_into: [image(), image(), window];
        max_pool_into mean_pool_into: [image(), &[2, 2], window];
        outer_into: [row(), row()];
        reshape_into: [x, &[4]];
        transpose_into: [x, &[1, 0]];
        concat_into: [[x, x], 1];
        gather_into: [x, &whole, 1];
    }
    calls! { blas:
        asum_into nrm2_into copy: [x];
        dot_into: [x, x];
        scal: [2.0];
        axpy: [2.0, x];
        gemm: [2.0, x, x, 0.5];
    }
    let indices = std::cell::RefCell::new(SharedTensor::new(DType::I64, &[]));
    each("top_k_into", &|values| ops::top_k_into(device, x, 1, 1, values, &mut *indices.borrow_mut()));
    assert_eq!(missing, [""; 0]);
}
