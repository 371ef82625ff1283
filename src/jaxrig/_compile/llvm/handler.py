"""The FFI handler, in LLVM IR. The offsets are those of XLA's stable `c_api.h`.

The handler looks up the call's one attribute in a table of `ROW`s, which ends at a key of 0. Then
it passes the data of all arguments and results to that kernel, with the first argument's length as
the number of items.
"""

import numpy as np

ROW = np.dtype([("key", np.int64), ("address", np.uintp), ("calls", np.int64)])
"""A kernel's key, its address, and the number of its calls that are running."""
RETIRED = 1
"""The key of a row that is free again."""

_MESSAGE = "jaxrig has freed the native kernel of this program. Compile it again."

TEXT = f"""
@table = global ptr null
@clock = private constant i32 0
@message = private constant [{len(_MESSAGE) + 1} x i8] c"{_MESSAGE}\\00"

define internal ptr @field(ptr %structure, i64 %offset) nounwind {{
  %address = getelementptr i8, ptr %structure, i64 %offset
  %value = load ptr, ptr %address
  ret ptr %value
}}

; Copies the `data` of each XLA_FFI_Buffer in a list.
define internal void @collect(ptr %buffers, i64 %count, ptr %arrays) nounwind {{
entry:
  br label %next
next:
  %i = phi i64 [0, %entry], [%following, %next]
  %from = getelementptr ptr, ptr %buffers, i64 %i
  %buffer = load ptr, ptr %from
  %data = call ptr @field(ptr %buffer, i64 24)
  %to = getelementptr ptr, ptr %arrays, i64 %i
  store ptr %data, ptr %to
  %following = add i64 %i, 1
  %more = icmp ult i64 %following, %count
  br i1 %more, label %next, label %done
done:
  ret void
}}

define ptr @handler(ptr %frame) nounwind {{
entry:
  %extension = call ptr @field(ptr %frame, i64 8)
  %is_plain = icmp eq ptr %extension, null
  br i1 %is_plain, label %search, label %extended
extended:
  %type_at = getelementptr i8, ptr %extension, i64 8
  %type = load i32, ptr %type_at
  %is_query = icmp eq i32 %type, 1
  br i1 %is_query, label %describe, label %search
describe: ; XLA_FFI_Metadata: version 0.1 of the interface, no traits and no state
  %metadata = call ptr @field(ptr %extension, i64 24)
  %version = getelementptr i8, ptr %metadata, i64 8
  store {{i64, ptr, i32, i32, i32}} {{i64 24, ptr null, i32 0, i32 1, i32 0}}, ptr %version
  ret ptr null
search:
  %attributes = call ptr @field(ptr %frame, i64 160)
  %attribute = load ptr, ptr %attributes
  %key_at = call ptr @field(ptr %attribute, i64 8)
  %key = load i64, ptr %key_at, align 1
  %rows = load ptr, ptr @table
  br label %look
look:
  %row = phi ptr [%rows, %search], [%next_row, %other]
  %found = load atomic i64, ptr %row acquire, align 8
  %is_it = icmp eq i64 %found, %key
  br i1 %is_it, label %claim, label %other
other:
  %next_row = getelementptr i8, ptr %row, i64 {ROW.itemsize}
  %is_end = icmp eq i64 %found, 0
  br i1 %is_end, label %fail, label %look
claim: ; Python retires a key and then reads the count, so count first and then read the key again
  %calls = getelementptr i8, ptr %row, i64 16
  atomicrmw add ptr %calls, i64 1 seq_cst
  %again = load atomic i64, ptr %row seq_cst, align 8
  %is_alive = icmp eq i64 %again, %key
  br i1 %is_alive, label %run, label %withdraw
run:
  %num_args_at = getelementptr i8, ptr %frame, i64 56
  %num_args = load i64, ptr %num_args_at
  %num_results_at = getelementptr i8, ptr %frame, i64 96
  %num_results = load i64, ptr %num_results_at
  %num_arrays = add i64 %num_args, %num_results
  %arrays = alloca ptr, i64 %num_arrays
  %args = call ptr @field(ptr %frame, i64 72)
  call void @collect(ptr %args, i64 %num_args, ptr %arrays)
  %results = call ptr @field(ptr %frame, i64 112)
  %rest = getelementptr ptr, ptr %arrays, i64 %num_args
  call void @collect(ptr %results, i64 %num_results, ptr %rest)
  %batch = load ptr, ptr %args
  %sizes = call ptr @field(ptr %batch, i64 40)
  %count = load i64, ptr %sizes
  %kernel = call ptr @field(ptr %row, i64 8)
  call i64 %kernel(i64 %count, ptr %arrays, ptr @clock, i32 0)
  atomicrmw sub ptr %calls, i64 1 seq_cst
  ret ptr null
withdraw:
  atomicrmw sub ptr %calls, i64 1 seq_cst
  br label %fail
fail: ; XLA_FFI_Error_Create, with the code NOT_FOUND
  %request = alloca {{i64, ptr, ptr, i32}}
  store {{i64, ptr, ptr, i32}} {{i64 28, ptr null, ptr @message, i32 5}}, ptr %request
  %api = call ptr @field(ptr %frame, i64 16)
  %create = call ptr @field(ptr %api, i64 48)
  %error = call ptr %create(ptr %request)
  ret ptr %error
}}
"""
