; Hears SIGINT while Python cannot, and lets the host see what Python then does.
;
; live/hooks.py puts a hook in front of the signal's C handler. The hook tells the host,
; and then always passes the signal on.

declare i32 @getpid()
declare ptr @$errno()
declare i32 @PyGILState_Check()
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i32 @PyErr_CheckSignals()
declare void @PyErr_Clear()
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_NormalizeException(ptr, ptr, ptr)
declare void @PyErr_Restore(ptr, ptr, ptr)
declare ptr @PyObject_CallFunctionObjArgs(ptr, ...)
declare ptr @PyTuple_GetItem(ptr, i64)
declare void @Py_DecRef(ptr)

; Whether a kernel is running, or starts soon, as one in a loop of XLA's would.
define internal i1 @is_busy() #0 {
entry:
  %began = call i64 @now()
  ; Python may still be inside the callback around one of the host's own calls.
  %counted = $read(@control, Control.counted_at)
  %since = sub i64 %began, %counted
  %recent = icmp slt i64 %since, $EXPECTING
  br i1 %recent, label %yes, label %resetting
yes:
  ret i1 true
resetting:
  %reset = $swap(@control, Control.watch, $BUSY, $QUIET)
  br label %look
look:
  %running = $read(@control, Control.running)
  %watch = $read(@control, Control.watch)
  %some = icmp sgt i64 %running, 0
  %started = icmp eq i64 %watch, $BUSY
  %busy = or i1 %some, %started
  %asleep = icmp eq i64 %watch, $ASLEEP
  %known = or i1 %busy, %asleep
  %time = call i64 @now()
  %waited = sub i64 %time, %began
  %over = icmp sgt i64 %waited, $EXPECTING
  %done = or i1 %known, %over
  br i1 %done, label %end, label %napping
napping:
  call i32 @usleep(i32 200)
  br label %look
end:
  ret i1 %busy
}

; Holds a signal back until the host is ready for what Python will do with it. Returns
; whether to pass it on now. If not, the host sends it again.
define internal i1 @hold_signal() #0 {
entry:
  %process = call i32 @getpid()
  %wide = sext i32 %process to i64
  %watched = $get(@control, Control.process)
  %own = icmp eq i64 %wide, %watched
  br i1 %own, label %holding, label %passing
holding:
  %first = $swap(@control, Control.signal, $CLEAR, $HELD)
  br i1 %first, label %waking, label %passing
waking:
  call void @wake_host()
  ; The host needs Python's lock, so it is no use to wait while holding that.
  %locked = call i32 @PyGILState_Check()
  %free = icmp eq i32 %locked, 0
  br i1 %free, label %waiting, label %late
waiting:
  %naps = phi i64 [0, %waking], [%more, %napping]
  call i32 @usleep(i32 200)
  %state = $read(@control, Control.signal)
  %held = icmp eq i64 %state, $HELD
  br i1 %held, label %napping, label %passing
napping:
  %more = add i64 %naps, 1
  %patient = icmp slt i64 %naps, $HOLDING_NAPS
  br i1 %patient, label %waiting, label %late
late:
  %some = call i1 @is_busy()
  %next = select i1 %some, i64 $OWED, i64 $CLEAR
  %moved = $swap(@control, Control.signal, $HELD, %next)
  %owed = and i1 %moved, %some
  br i1 %owed, label %keeping, label %passing
keeping:
  ret i1 false
passing:
  ret i1 true
}

; A library may have put its own handler between two hooks. Only the first holds the
; signal, and a ring of them ends.
define internal void @hook(i64 %number, i32 %signal, ptr %info, ptr %context) #0 {
entry:
  %errno.p = call ptr @$errno()
  %errno = load i32, ptr %errno.p
  %thread = call i64 @pthread_self()
  %main = $get(@control, Control.main)
  %on_main = icmp eq i64 %thread, %main
  br i1 %on_main, label %waking, label %hearing
waking:
  %nudged = $swap(@control, Control.nudged, 1, 0)
  br i1 %nudged, label %end, label %hearing
hearing:
  %depth.p = $field(@control, Control.depth)
  %depth = load atomic i64, ptr %depth.p seq_cst, align 8
  %outermost = icmp eq i64 %depth, 0
  br i1 %outermost, label %holding, label %within
holding:
  %now = call i1 @hold_signal()
  br i1 %now, label %passing, label %end
within:
  %shallow = icmp slt i64 %depth, $HOOKS
  br i1 %shallow, label %passing, label %end
passing:
  %handlers = $field(@control, Control.handlers)
  %handler.p = getelementptr ptr, ptr %handlers, i64 %number
  %handler = load ptr, ptr %handler.p
  atomicrmw add ptr %depth.p, i64 1 seq_cst
  call void %handler(i32 %signal, ptr %info, ptr %context)
  atomicrmw sub ptr %depth.p, i64 1 seq_cst
  %cleared = $swap(@control, Control.signal, $RELEASED, $CLEAR)
  br label %end
end:
  store i32 %errno, ptr %errno.p
  ret void
}

$hooks

; The host is ready. Returns the state that the signal was in.
define i64 @release_signal() #0 {
  %held = $swap(@control, Control.signal, $HELD, $RELEASED)
  %owed = $swap(@control, Control.signal, $OWED, $RELEASED)
  %other = select i1 %owed, i64 $OWED, i64 $CLEAR
  %state = select i1 %held, i64 $HELD, i64 %other
  ret i64 %state
}

; For `Py_AddPendingCall`: the main thread has come back to Python.
define i32 @note_answer(ptr %unused) #0 {
  $publish(@control, Control.unanswered, 0)
  %greeter = $get(@control, Control.greeter)
  %result = call ptr (ptr, ...) @PyObject_CallFunctionObjArgs(ptr %greeter, ptr null)
  call void @Py_DecRef(ptr %result)
  %raised = icmp eq ptr %result, null
  %status = sext i1 %raised to i32
  ret i32 %status
}

; For `Py_AddPendingCall` too.
define i32 @drop(ptr %object) #0 {
  call void @Py_DecRef(ptr %object)
  ret i32 0
}

; Shows the exception that is set to `%listener(first, exception)`, and sets it again.
define internal void @show_exception(ptr %listener, ptr %first) #0 {
  %type.p = alloca ptr
  %value.p = alloca ptr
  %trace.p = alloca ptr
  call void @PyErr_Fetch(ptr %type.p, ptr %value.p, ptr %trace.p)
  call void @PyErr_NormalizeException(ptr %type.p, ptr %value.p, ptr %trace.p)
  %type = load ptr, ptr %type.p
  %value = load ptr, ptr %value.p
  %trace = load ptr, ptr %trace.p
  %result = call ptr (ptr, ...) @PyObject_CallFunctionObjArgs(ptr %listener, ptr %first, ptr %value, ptr null)
  call void @Py_DecRef(ptr %result)
  call void @PyErr_Restore(ptr %type, ptr %value, ptr %trace)
  ret void
}

; Python's handlers run on the main thread alone, which here is in the midst of a kernel.
define internal void @run_handlers() #0 {
entry:
  %lock = call i32 @PyGILState_Ensure()
  %inside.p = $field(@control, Control.inside)
  atomicrmw add ptr %inside.p, i64 1 seq_cst
  %status = call i32 @PyErr_CheckSignals()
  %quiet = icmp eq i32 %status, 0
  br i1 %quiet, label %end, label %raised
raised:
  %listener = $get(@control, Control.listener)
  call void @show_exception(ptr %listener, ptr %listener)
  call void @PyErr_Clear()
  br label %end
end:
  atomicrmw sub ptr %inside.p, i64 1 seq_cst
  call void @PyGILState_Release(i32 %lock)
  ret void
}

; A `Py_tracefunc`, for Python 3.11. It calls `%listener(frame, exception)` when one is
; raised, and `%listener(frame)` when one ends a frame.
define i32 @trace_exceptions(ptr %listener, ptr %frame, i32 %event, ptr %detail) #0 {
entry:
  switch i32 %event, label %fine [i32 1, label %raised i32 3, label %returned]
returned:
  %unwound = icmp eq ptr %detail, null
  br i1 %unwound, label %calling, label %fine
raised:
  %value = call ptr @PyTuple_GetItem(ptr %detail, i64 1)
  br label %calling
calling:
  %exception = phi ptr [null, %returned], [%value, %raised]
  %result = call ptr (ptr, ...) @PyObject_CallFunctionObjArgs(ptr %listener, ptr %frame, ptr %exception, ptr null)
  %replaced = icmp eq ptr %result, null
  br i1 %replaced, label %replacing, label %kept
kept:
  call void @Py_DecRef(ptr %result)
  br label %fine
fine:
  ret i32 0
replacing:
  call void @show_exception(ptr %listener, ptr %frame)
  ret i32 -1
}
