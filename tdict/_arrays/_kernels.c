/* The twins of the functions in kernels.py, which says what each one does.
 *
 * Arrays arrive through the buffer protocol. Nothing is trusted: every size is checked, and an
 * index is read once and checked where it is used, since it may lie in a file that is changing.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__GNUC__)
#define PREFETCH(address) __builtin_prefetch(address)
#else
#define PREFETCH(address) ((void)0)
#endif

#define FLOAT32_LIMIT 16777216.0
#define CACHE_LINE 64
#define ROWS_AHEAD 8             /* how far ahead of the copy rows are fetched */
#define FETCHED_BYTES 512        /* how much of a row is fetched; the processor does the rest */
#define LARGE_COPY (1 << 16)     /* a copy of this many bytes releases the GIL */
#define MOST_BUFFERS 5

static PyObject *number_types; /* the set that kernels.py calls NUMBER_TYPES */

/* The buffers that a call holds. After one is refused, `take` refuses the rest. */
typedef struct { Py_buffer views[MOST_BUFFERS]; int count, failed; } Held;

static Py_buffer *take(Held *held, PyObject *object, int flags) {
    Py_buffer *view = &held->views[held->count];
    held->failed = held->failed || PyObject_GetBuffer(object, view, flags) < 0;
    held->count += !held->failed;
    return view;
}

static int refuse(Held *held, const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return held->failed = 1;
}

/* Release the buffers. Return None, or NULL if the call has failed. */
static PyObject *finish(Held *held) {
    while (held->count) PyBuffer_Release(&held->views[--held->count]);
    return held->failed ? NULL : Py_NewRef(Py_None);
}

static int has_arguments(Py_ssize_t count, Py_ssize_t expected) {
    if (count != expected) PyErr_Format(PyExc_TypeError, "expected %zd arguments", expected);
    return count == expected;
}

/* The letter for a buffer's kind of item, which is one for all sizes of integer. 0 if unknown. */
static char kind_of(const Py_buffer *view) {
    const char *format = view->format + (view->format[0] == '=');
    switch (format[0]) {
    case 'b': case 'h': case 'i': case 'l': case 'q': return 'i';
    case 'B': case 'H': case 'I': case 'L': case 'Q': return 'u';
    case 'e': case 'f': case 'd': return 'f';
    case '?': case 'Z': return format[0];
    default: return 0;
    }
}

/* Take a flat array of int64 (kind 'i') or float64 ('f'). It may be strided or unaligned. */
static Py_buffer *take_vector(Held *held, PyObject *object, char kind, int flags) {
    Py_buffer *view = take(held, object, PyBUF_RECORDS_RO | flags);
    if (!held->failed && (view->ndim != 1 || view->itemsize != 8 || kind_of(view) != kind))
        refuse(held, "expected a flat array of int64 or float64");
    return view;
}

#define LENGTH(view) ((view)->shape[0])
#define ITEM(view, i) ((char *)(view)->buf + (i) * (view)->strides[0])

static int64_t load_int(const void *at) { int64_t n; memcpy(&n, at, 8); return n; }
static double load_double(const void *at) { double x; memcpy(&x, at, 8); return x; }

/* Take a contiguous array of at least `ndim` dimensions. */
static Py_buffer *take_array(Held *held, PyObject *object, int ndim, int flags) {
    Py_buffer *view = take(held, object, PyBUF_C_CONTIGUOUS | flags);
    if (!held->failed && view->ndim < ndim) refuse(held, "the array has too few dimensions");
    return view;
}

/* The bytes in one item of the first `ndim` dimensions. It is 0 if the array is empty. */
static Py_ssize_t item_bytes(const Py_buffer *view, int ndim) {
    Py_ssize_t size = view->len;
    for (int dim = 0; dim < ndim && size; dim++) size /= view->shape[dim];
    return size;
}

static PyThreadState *release_gil_for(Py_ssize_t nbytes) {
    return nbytes >= LARGE_COPY ? PyEval_SaveThread() : NULL;
}

static void restore_gil(PyThreadState *state) { if (state) PyEval_RestoreThread(state); }

static void prefetch(const char *start, Py_ssize_t nbytes) {
    for (Py_ssize_t at = 0; at < nbytes && at < FETCHED_BYTES; at += CACHE_LINE)
        PREFETCH(start + at);
    if (nbytes) PREFETCH(start + nbytes - 1);
}

/* A copy of a size that the compiler knows needs no call. */
static inline void copy_bytes(char *to, const char *from, Py_ssize_t nbytes) {
    if (nbytes == 1) *to = *from;
    else if (nbytes == 4) memmove(to, from, 4);
    else if (nbytes == 8) memmove(to, from, 8);
    else memmove(to, from, nbytes);
}

/* Packing a step */

/* Narrow a run of float64 (`wide` is 'f') or int64. With no `to`, only check that it can be. */
static inline int narrow(const char *from, Py_ssize_t from_step, char *to, Py_ssize_t to_step,
                         Py_ssize_t count, char wide) {
    int64_t too_large = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        const char *item = from + i * from_step;
        double number = wide == 'f' ? load_double(item) : (double)load_int(item);
        float rounded = to ? (float)number : 0;
        if (to) memcpy(to + i * to_step, &rounded, 4);
        else too_large |= fabs(number) >= FLOAT32_LIMIT;
    }
    return !too_large;
}

/* Copy the items from dimension `dim` on. If they have a `wide` kind, do as `narrow` does. */
static int copy_items(const Py_buffer *source, const char *from, const Py_buffer *place, char *to,
                      int dim, char wide) {
    int is_scalar = dim == source->ndim, is_last = dim + 1 >= source->ndim;
    Py_ssize_t count = is_scalar ? 1 : source->shape[dim], size = source->itemsize;
    Py_ssize_t from_step = is_scalar ? size : source->strides[dim];
    Py_ssize_t to_step = is_scalar ? size : place->strides[dim];
    if (is_last && wide == 'f' && from_step == 8 && to_step == 4) /* so that it is vectorized */
        return narrow(from, 8, to, 4, count, 'f');
    if (is_last && wide) return narrow(from, from_step, to, to_step, count, wide);
    if (is_last && from_step == size && to_step == size) size *= count, count = 1;
    for (Py_ssize_t i = 0; i < count; i++) {
        char *target = to ? to + i * to_step : NULL;
        if (is_last) copy_bytes(target, from + i * from_step, size);
        else if (!copy_items(source, from + i * from_step, place, target, dim + 1, wide)) return 0;
    }
    return 1;
}

static int copy_if_it_fits(const Py_buffer *source, const Py_buffer *place) {
    char kind = kind_of(source), wanted = kind_of(place);
    if (!kind || source->ndim != place->ndim) return 0;
    for (int dim = 0; dim < source->ndim; dim++)
        if (source->shape[dim] != place->shape[dim]) return 0;
    if (kind == wanted && source->itemsize == place->itemsize)
        return !place->len || copy_items(source, source->buf, place, place->buf, 0, 0);
    int is_wide = (kind == 'f' || kind == 'i') && source->itemsize == 8;
    return is_wide && wanted == 'f' && place->itemsize == 4
        && copy_items(source, source->buf, place, NULL, 0, kind)
        && copy_items(source, source->buf, place, place->buf, 0, kind);
}

/* Return 1 if `value` was copied to `place`, 0 if it was left, and -1 after an error. */
static int pack_value(PyObject *value, const Py_buffer *place) {
    union { double real; int64_t whole; char flag; } number;
    Py_buffer source = {.buf = &number, .itemsize = 8};
    int overflow = 0, is_number;
    if (PyFloat_CheckExact(value)) {
        number.real = PyFloat_AS_DOUBLE(value), source.format = "d";
    } else if (PyBool_Check(value)) {
        number.flag = value == Py_True, source.format = "?", source.itemsize = 1;
    } else if (PyLong_CheckExact(value)) {
        number.whole = PyLong_AsLongLongAndOverflow(value, &overflow), source.format = "q";
    } else if ((is_number = PySet_Contains(number_types, (PyObject *)Py_TYPE(value))) <= 0) {
        return is_number;
    } else if (PyObject_GetBuffer(value, &source, PyBUF_RECORDS_RO) < 0) {
        PyErr_Clear(); /* a dtype such as datetime64 */
        return 0;
    }
    int fits = !overflow && copy_if_it_fits(&source, place);
    PyBuffer_Release(&source);
    return fits;
}

static PyObject *pack_step(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments(count, 2)) return NULL;
    PyObject *places = args[0], *step = args[1], *key, *place;
    if (!PyDict_Check(places) || !PyDict_Check(step))
        return PyErr_Format(PyExc_TypeError, "expected two dicts");
    if (PyDict_Size(places) != PyDict_Size(step))
        return PyErr_Format(PyExc_KeyError, "the step has other keys");
    PyObject *left = PyList_New(0);
    for (Py_ssize_t position = 0; left && PyDict_Next(places, &position, &key, &place);) {
        /* Comparing keys may run Python code, which could empty the dicts. */
        Py_INCREF(key), Py_INCREF(place);
        PyObject *value = Py_XNewRef(PyDict_GetItemWithError(step, key));
        Py_buffer target;
        int status = value ? 0 : -1;
        if (!value && !PyErr_Occurred()) PyErr_SetString(PyExc_KeyError, "the step has other keys");
        if (value && PyMemoryView_Check(place)) {
            if ((status = PyObject_GetBuffer(place, &target, PyBUF_RECORDS)) == 0) {
                status = pack_value(value, &target);
                PyBuffer_Release(&target);
            }
        }
        if (status < 0 || (status == 0 && PyList_Append(left, key) < 0)) Py_CLEAR(left);
        Py_DECREF(key), Py_DECREF(place);
        Py_XDECREF(value);
    }
    return left;
}

/* Gathering records */

typedef struct { Py_buffer out; Py_ssize_t start, size; } Field;

/* Return whether all the slots are in range. */
static int copy_records(const Py_buffer *records, const Py_buffer *slots, const Field *fields,
                        Py_ssize_t field_count, Py_ssize_t first_byte, Py_ssize_t last_byte) {
    Py_ssize_t count = LENGTH(slots), size = item_bytes(records, 1);
    uint64_t capacity = LENGTH(records);
    const char *base = records->buf;
    for (Py_ssize_t i = -ROWS_AHEAD; i < count; i++) {
        uint64_t slot = i + ROWS_AHEAD < count ? load_int(ITEM(slots, i + ROWS_AHEAD)) : -1;
        if (slot < capacity) prefetch(base + slot * size + first_byte, last_byte - first_byte);
        if (i < 0) continue;
        if ((slot = load_int(ITEM(slots, i))) >= capacity) return 0;
        for (const Field *field = fields; field < fields + field_count; field++)
            copy_bytes((char *)field->out.buf + i * field->size, base + slot * size + field->start,
                       field->size);
    }
    return 1;
}

static PyObject *gather_records(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments(count, 4)) return NULL;
    Held held = {.count = 0};
    Py_buffer *records = take_array(&held, args[0], 1, 0);
    Py_buffer *slots = take_vector(&held, args[1], 'i', 0);
    PyObject *starts = held.failed ? NULL : PySequence_Tuple(args[2]);
    PyObject *outs = starts ? PySequence_Tuple(args[3]) : NULL;
    Py_ssize_t wanted = outs ? PyTuple_GET_SIZE(outs) : 0, taken = 0, nbytes = 0;
    Field *fields = outs ? PyMem_New(Field, wanted + 1) : NULL;
    if (outs && !fields) PyErr_NoMemory();
    held.failed = !fields;
    if (fields && PyTuple_GET_SIZE(starts) != wanted) refuse(&held, "each field needs one start");
    Py_ssize_t first_byte = PY_SSIZE_T_MAX, last_byte = 0;
    while (!held.failed && taken < wanted) {
        Field *field = &fields[taken];
        field->start = PyLong_AsSsize_t(PyTuple_GET_ITEM(starts, taken));
        held.failed = (field->start == -1 && PyErr_Occurred())
            || PyObject_GetBuffer(PyTuple_GET_ITEM(outs, taken), &field->out, PyBUF_WRITABLE) < 0;
        if (held.failed) break;
        taken++, nbytes += field->out.len;
        field->size = LENGTH(slots) ? field->out.len / LENGTH(slots) : 0;
        if (field->size * LENGTH(slots) != field->out.len || field->start < 0
            || field->start > item_bytes(records, 1) - field->size) {
            refuse(&held, "a field does not fit the records");
            break;
        }
        first_byte = Py_MIN(first_byte, field->start);
        last_byte = Py_MAX(last_byte, field->start + field->size);
    }
    if (!held.failed && wanted) {
        PyThreadState *state = release_gil_for(nbytes);
        int in_range = copy_records(records, slots, fields, wanted, first_byte, last_byte);
        restore_gil(state);
        if (!in_range) refuse(&held, "a slot is out of range");
    }
    while (taken) PyBuffer_Release(&fields[--taken].out);
    PyMem_Free(fields);
    Py_XDECREF(starts);
    Py_XDECREF(outs);
    return finish(&held);
}

/* The sum tree. Paths advance together, one level at a time, so that their cache misses overlap. */

#define PATHS 256

static Py_buffer *take_tree(Held *held, PyObject *object, int flags) {
    Py_buffer *tree = take_vector(held, object, 'f', flags);
    if (!held->failed && (LENGTH(tree) < 2 || LENGTH(tree) & (LENGTH(tree) - 1)
                          || tree->strides[0] != 8 || (uintptr_t)tree->buf % 8))
        refuse(held, "a tree is contiguous and aligned, and its size is a power of two");
    return tree;
}

static PyObject *set_weights(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments(count, 3)) return NULL;
    Held held = {.count = 0};
    Py_buffer *tree = take_tree(&held, args[0], PyBUF_WRITABLE);
    Py_buffer *slots = take_vector(&held, args[1], 'i', 0);
    Py_buffer *weights = take_vector(&held, args[2], 'f', 0);
    if (!held.failed && LENGTH(slots) != LENGTH(weights)) refuse(&held, "each slot needs a weight");
    for (Py_ssize_t first = 0; !held.failed && first < LENGTH(slots); first += PATHS) {
        Py_ssize_t paths = Py_MIN(PATHS, LENGTH(slots) - first), leaves = LENGTH(tree) / 2;
        uint64_t nodes[PATHS];
        double *sums = tree->buf;
        for (Py_ssize_t i = 0; i < paths && !held.failed; i++) {
            nodes[i] = load_int(ITEM(slots, first + i));
            if (nodes[i] >= (uint64_t)leaves) refuse(&held, "a slot is out of range");
            else sums[nodes[i] += leaves] = load_double(ITEM(weights, first + i));
        }
        for (Py_ssize_t width = leaves; width > 1 && !held.failed; width /= 2)
            for (Py_ssize_t i = 0; i < paths; i++) {
                uint64_t node = nodes[i] /= 2;
                sums[node] = sums[2 * node] + sums[2 * node + 1];
            }
    }
    return finish(&held);
}

static PyObject *find_slots(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments(count, 3)) return NULL;
    Held held = {.count = 0};
    Py_buffer *tree = take_tree(&held, args[0], 0);
    Py_buffer *targets = take_vector(&held, args[1], 'f', 0);
    Py_buffer *slots = take_vector(&held, args[2], 'i', PyBUF_WRITABLE);
    if (!held.failed && LENGTH(slots) != LENGTH(targets)) refuse(&held, "each target needs a slot");
    for (Py_ssize_t first = 0; !held.failed && first < LENGTH(slots); first += PATHS) {
        Py_ssize_t paths = Py_MIN(PATHS, LENGTH(slots) - first), leaves = LENGTH(tree) / 2;
        const double *sums = tree->buf;
        int64_t nodes[PATHS];
        double rests[PATHS];
        for (Py_ssize_t i = 0; i < paths; i++)
            nodes[i] = 1, rests[i] = load_double(ITEM(targets, first + i));
        for (Py_ssize_t width = 1; width < leaves; width *= 2)
            for (Py_ssize_t i = 0; i < paths; i++) {
                const double *children = sums + 2 * nodes[i];
                int goes_right = (rests[i] >= children[0]) & (children[1] > 0);
                rests[i] -= children[0] * goes_right; /* a branch would be mispredicted */
                nodes[i] = 2 * nodes[i] + goes_right;
                if (2 * width < leaves) PREFETCH(sums + 2 * nodes[i]);
            }
        for (Py_ssize_t i = 0; i < paths; i++) {
            nodes[i] -= leaves;
            memcpy(ITEM(slots, first + i), &nodes[i], 8);
        }
    }
    return finish(&held);
}

/* Ragged rows */

typedef struct { const Py_buffer *starts, *stops; int64_t size; } Rows;

static Rows take_rows(Held *held, PyObject *starts, PyObject *stops) {
    Rows rows = {.starts = take_vector(held, starts, 'i', 0)};
    rows.stops = take_vector(held, stops, 'i', 0);
    if (!held->failed && LENGTH(rows.starts) != LENGTH(rows.stops))
        refuse(held, "each start needs a stop");
    return rows;
}

/* Return the length of row `i` and set its `start`. Return -1 if it is outside the source. */
static inline int64_t read_row(const Rows *rows, Py_ssize_t i, int64_t *start) {
    int64_t stop = load_int(ITEM(rows->stops, i));
    *start = load_int(ITEM(rows->starts, i));
    return 0 <= *start && *start <= stop && stop <= rows->size ? stop - *start : -1;
}

static PyObject *measure_rows(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments(count, 4)) return NULL;
    Held held = {.count = 0};
    Rows rows = take_rows(&held, args[0], args[1]);
    Py_buffer *offsets = take_vector(&held, args[3], 'i', PyBUF_WRITABLE);
    rows.size = held.failed ? 0 : PyLong_AsLongLong(args[2]);
    held.failed |= rows.size == -1 && PyErr_Occurred();
    if (!held.failed && LENGTH(offsets) - 1 != LENGTH(rows.starts))
        refuse(&held, "expected one more offset than there are rows");
    int64_t total = 0, start;
    for (Py_ssize_t i = 0; !held.failed && total >= 0; i++) {
        memcpy(ITEM(offsets, i), &total, 8);
        if (i == LENGTH(rows.starts)) break;
        int64_t length = read_row(&rows, i, &start);
        total = length < 0 || length > INT64_MAX - total ? -1 : total + length;
    }
    PyObject *none = finish(&held);
    Py_XDECREF(none);
    return none ? PyLong_FromLongLong(total) : NULL;
}

/* Fill `nbytes`, which is a multiple of the size of `fill`, with copies of it. */
static void fill_bytes(char *to, Py_ssize_t nbytes, const Py_buffer *fill, int is_one_byte) {
    if (is_one_byte || !nbytes) {
        memset(to, *(const char *)fill->buf, nbytes);
        return;
    }
    memmove(to, fill->buf, fill->len);
    for (Py_ssize_t done = fill->len; done < nbytes; done *= 2)
        memcpy(to + done, to, Py_MIN(done, nbytes - done));
}

/* Copy the rows to `out`: back to back, or with a `fill` each to its own row of `out`. */
static void copy_rows(Held *held, const Py_buffer *source, Rows *rows, const Py_buffer *out,
                      const Py_buffer *fill, int left) {
    Py_ssize_t count = LENGTH(rows->starts), size = item_bytes(source, 1), used = 0;
    Py_ssize_t row_bytes = fill ? item_bytes(out, 1) : 0;
    int fits = 1, is_one_byte = fill && !memcmp(fill->buf, (char *)fill->buf + 1, fill->len - 1);
    const char *base = source->buf;
    rows->size = LENGTH(source);
    PyThreadState *state = release_gil_for(out->len);
    for (Py_ssize_t i = -ROWS_AHEAD; i < count && fits; i++) {
        int64_t start, length = i + ROWS_AHEAD < count ? read_row(rows, i + ROWS_AHEAD, &start) : 0;
        if (length > 0) prefetch(base + start * size, length * size);
        if (i < 0) continue;
        length = read_row(rows, i, &start);
        Py_ssize_t nbytes = length * size, spare = (fill ? row_bytes : out->len - used) - nbytes;
        if (!(fits = length >= 0 && spare >= 0) || !out->len) continue;
        char *to = (char *)out->buf + used;
        if (fill) fill_bytes(left ? to : to + nbytes, spare, fill, is_one_byte);
        if (nbytes) copy_bytes(left ? to + spare : to, base + start * size, nbytes);
        used += fill ? row_bytes : nbytes;
    }
    restore_gil(state);
    if (!fits || used != out->len) refuse(held, "the rows do not fit the arrays");
}

static PyObject *pack_rows(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments(count, 4)) return NULL;
    Held held = {.count = 0};
    Py_buffer *source = take_array(&held, args[0], 1, 0);
    Rows rows = take_rows(&held, args[1], args[2]);
    Py_buffer *out = take_array(&held, args[3], 1, PyBUF_WRITABLE);
    if (!held.failed) copy_rows(&held, source, &rows, out, NULL, 0);
    return finish(&held);
}

static PyObject *pad_rows(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments(count, 6)) return NULL;
    Held held = {.count = 0};
    Py_buffer *source = take_array(&held, args[0], 1, 0);
    Rows rows = take_rows(&held, args[1], args[2]);
    Py_buffer *fill = take_array(&held, args[3], 0, 0);
    Py_buffer *out = take_array(&held, args[5], 2, PyBUF_WRITABLE);
    int left = held.failed ? 0 : PyObject_IsTrue(args[4]);
    held.failed |= left < 0;
    if (!held.failed && (!fill->len || fill->len != source->itemsize || fill->len != out->itemsize
                         || LENGTH(out) != LENGTH(rows.starts)))
        refuse(&held, "expected one size of item, and a row of out for each row");
    if (!held.failed) copy_rows(&held, source, &rows, out, fill, left);
    return finish(&held);
}

static PyObject *set_number_types(PyObject *module, PyObject *types) {
    if (!PyFrozenSet_Check(types)) return PyErr_Format(PyExc_TypeError, "expected a frozenset");
    Py_SETREF(number_types, Py_NewRef(types));
    Py_RETURN_NONE;
}

#define KERNEL(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}

static PyMethodDef functions[] = {
    KERNEL(pack_step), KERNEL(gather_records), KERNEL(set_weights), KERNEL(find_slots),
    KERNEL(measure_rows), KERNEL(pack_rows), KERNEL(pad_rows),
    {"set_number_types", set_number_types, METH_O, NULL},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, -1, functions};

PyMODINIT_FUNC PyInit__kernels(void) {
    number_types = PyFrozenSet_New(NULL);
    return number_types ? PyModule_Create(&definition) : NULL;
}
