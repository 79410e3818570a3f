use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use tenstow_core::DType;
use tenstow_core::primitive::Binary;

use super::*;
use crate::ExpressionsBuilder;
use crate::expr::Evaluator;

fn evaluate(dim: &Dim, symbols: &[i64]) -> i64 {
    let mut builder = ExpressionsBuilder::default();
    let expression = builder.add(dim);
    let table = builder.finish();
    let mut sizes = Evaluator::new(symbols.len(), &table);
    symbols.iter().enumerate().for_each(|(symbol, &value)| sizes.set(symbol.into(), value));
    sizes.begin();
    sizes.value(&table, expression)
}

fn axis() -> impl Strategy<Value = i64> {
    prop_oneof![0..9i64, 0..100_000i64, 0..1i64 << 48]
}

fn integer() -> impl Strategy<Value = i64> {
    let near = |edge: i64| (-2..3i64).prop_map(move |offset| edge.wrapping_add(offset));
    prop_oneof![near(0), near(i64::MAX), near(i32::MAX.into()), near(LARGEST_SIZE), near(1 << 62), any::<i64>()]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

    #[test]
    fn simplifying_keeps_the_value_within_its_bounds(
        symbols in [1..9i64, 0..9i64, 0..9i64],
        steps in prop::collection::vec((0..9u8, any::<[prop::sample::Index; 2]>(), -4..7i64), 1..9),
    ) {
        let mut values: Vec<_> = (0..3).map(|index| (Dim::symbol(index), symbols[index])).collect();
        for (op, picks, number) in steps {
            let [(a, x), (b, y)] = picks.map(|pick| pick.get(&values).clone());
            let (dim, value) = match op {
                0 => (a + b, x + y),
                1 => (a - b, x - y),
                2 if (x * y).abs() < 10_000 => (a * b, x * y),
                3 => (a * number + number + 1, x * number + number + 1),
                4 => (a.at_most(&b), x.min(y)),
                5 => (a.at_least(&Dim::of(number)), x.max(number)),
                6 => (a.equals(&b), i64::from(x == y)),
                7 if y != 0 => (a.floor_div(&b), (x as f64 / y as f64).floor() as i64),
                _ => (a.ceil_div(number.abs() + 1), (x as f64 / (number.abs() + 1) as f64).ceil() as i64),
            };
            prop_assert_eq!(evaluate(&dim, &symbols), value);
            prop_assert!((dim.bounds().0..=dim.bounds().1).contains(&value.into()));
            values.push((dim, value));
        }
    }

    #[test]
    fn a_product_of_polynomials_divides_by_either(coefficients in any::<[[i8; 4]; 2]>()) {
        let [x, y] = [0, 1].map(Dim::symbol);
        let [a, b] = coefficients.map(|each| each.map(|it| i64::from(it % 3))).map(|[p, q, r, s]| &x * &y * p + &x * q + &y * r + s);
        prop_assert_eq!((&a * &b).quotient(&b), Some(a.clone()).filter(|_| !b.is(0)));
        prop_assert!(b.fixed().is_some() || (&a * &b + 1).quotient(&b).is_none());
    }

    #[test]
    fn a_models_integers_wrap_as_tensors_do(
        is_narrow in any::<bool>(),
        axes in [axis(), axis()],
        [read, constant] in [integer(), integer()],
        steps in prop::collection::vec((0..11usize, any::<[prop::sample::Index; 2]>()), 1..7),
    ) {
        use Binary::*;
        let dtype = if is_narrow { DType::I32 } else { DType::I64 };
        let wrap = |value: i128| if is_narrow { i64::from(value as i32) } else { value as i64 };
        let symbols = [axes[0], axes[1], read];
        let any = Symbol { index: 2.into(), known_from: 0, range: Range::Any };
        let leaves = [Dim::symbol(0), Dim::symbol(1), any.into(), Dim::of(constant), Dim::of(3)];
        let mut values: Vec<_> = leaves.map(|dim| (dim.clone(), wrap(evaluate(&dim, &symbols).into()))).into();
        for (op, picks) in steps {
            let op = [Add, Sub, Mul, Mul, Div, Rem, Mod, Min, Max, Less, Equal][op];
            let [(a, x), (b, y)] = picks.map(|pick| pick.get(&values).clone()).map(|(dim, value)| (dim, i128::from(value)));
            let value = wrap(match op {
                Div | Rem | Mod if y == 0 => continue,
                Add => x + y,
                Sub => x - y,
                Mul => x * y,
                Div => x / y,
                Rem => x % y,
                Mod => (x % y + y) % y,
                Min => x.min(y),
                Max => x.max(y),
                Less => (x < y).into(),
                _ => (x == y).into(),
            });
            let dim = a.binary(op, &b, dtype).unwrap();
            prop_assert_eq!(evaluate(&dim.wrapped(dtype), &symbols), value, "{:?} of {} and {}", op, x, y);
            let mut overflows = Vec::new();
            let size = dim.as_size(dtype, &mut overflows);
            if overflows.iter().all(|overflow| evaluate(overflow, &symbols) == 0) {
                prop_assert_eq!(evaluate(&size, &symbols), value, "{:?} of {} and {} as a size", op, x, y);
                prop_assert_eq!(evaluate(&size.saturated(), &symbols), value.clamp(-LARGEST_SIZE, LARGEST_SIZE));
            }
            values.push((dim, value));
        }
    }
}

#[test]
fn equal_sizes_get_equal_forms() {
    let (a, b) = (Dim::symbol(0), Dim::symbol(1));
    assert_eq!((&a + &b) * 12 - &b * 12, &a * 12);
    assert_eq!((&a * &b * 768).floor_div(&(&a * 64)), &b * 12);
    assert_eq!(a.ceil_div(2).ceil_div(2), a.ceil_div(4));
    assert_eq!(a.broadcast(&b).broadcast(&a), b.broadcast(&a));
    assert_eq!(a.at_most(&Dim::of(i64::MAX)), a);
    assert!([-1, i64::MIN, i64::MAX].iter().all(|&other| a.equals(&Dim::of(other)).is(0)));
}

#[test]
fn the_arithmetic_of_shapes_simplifies_once_it_is_used_as_a_size() {
    let (a, b) = (Dim::symbol(0), Dim::symbol(1));
    let count = &a * &b * 768;
    let rows = count.binary(Binary::Div, &Dim::of(64), DType::I64).unwrap();
    let is_unknown = rows.binary(Binary::Equal, &Dim::of(-1), DType::I64).unwrap();
    let narrowed = a.cast(DType::I64, DType::I32).cast(DType::I32, DType::I64);
    let sizes = [rows, is_unknown, narrowed].map(|dim| dim.as_size(DType::I64, &mut Vec::new()).saturated());
    assert_eq!(sizes, [&a * &b * 12, Dim::ZERO, a]);
}

#[test]
fn a_checked_equality_simplifies_later_sizes() {
    let (a, b, c) = (Dim::symbol(0), Dim::symbol(1), Dim::symbol(2));
    let mut equalities = Equalities::default();
    equalities.learn_zero(&((a.broadcast(&b) - &a) * 768));
    assert_eq!(equalities.simplify(&(a.broadcast(&b) + 1)), &a + 1);

    equalities.learn_zero(&(a.broadcast(&c) - b.broadcast(&c)));
    equalities.learn_zero(&(&a - &b));
    assert_eq!(evaluate(&equalities.simplify(&a.broadcast(&c)), &[5, 5, 1]), 5);
}
