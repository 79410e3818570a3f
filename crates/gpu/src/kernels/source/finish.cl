// What turns the sum of a product into its result.

// The views that `locate_batch` finds, and those that `locate_row` finds.
enum { LHS, RHS, OUT, RESIDUAL, GROUP, BATCH_VIEWS };
enum { LHS_ROW, OUT_ROW, RESIDUAL_ROW, ROW_VIEWS };

// Where one part of a split sum lies.
#define PART(split, product, row, column) ((split) * p.outputs + ((product) * p.rows + (row)) * p.columns + (column))

#if defined(HAS_second_scale)
#define SCALED(total, column) ((float)(total) * (scale_of(starts[GROUP], column) * second_scale_of(starts[GROUP], column)))
#elif defined(HAS_scale)
#define SCALED(total, column) ((float)(total) * scale_of(starts[GROUP], column))
#else
#define SCALED(total, column) (total)
#endif
#ifdef HAS_bias
#define WITH_BIAS(value, column) ((value) + bias[p.bias_offset + starts[GROUP] * p.columns + (column)])
#else
#define WITH_BIAS(value, column) (value)
#endif
#ifdef HAS_residual
#define WITH_RESIDUAL(value, row_start, column) ((value) + residual_value(starts[RESIDUAL] + (row_start) + (column)))
#else
#define WITH_RESIDUAL(value, row_start, column) (value)
#endif

// All of the epilogue but the activation.
#define SUMMED(total, residual_start, column) WITH_RESIDUAL(WITH_BIAS(SCALED(total, column), column), residual_start, column)
