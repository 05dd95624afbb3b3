; The XLA FFI handler that every kernel is linked with. It is the same for all
; kernels on a machine, so it is compiled once. Python fills in the $$ names.
; The layouts follow xla/ffi/api/c_api.h, which jaxlib ships.
;
; The call's last operand is int32[3]: the members, the most threads worth using, and the
; members that a thread claims at a time. Workers claim members from an atomic counter.
; The calling thread works too, and waits only for members that are claimed, never for a
; task that has not started. A late task finds nothing to claim, and so touches nothing
; but the job, which the last thread to leave it frees.

%List = type { i64, ptr, i64, ptr, ptr }
%Frame = type { i64, ptr, ptr, ptr, i32, %List, %List }
%Buffer = type { i64, ptr, i32, ptr }
%Version = type { i64, ptr, i32, i32 }
; Its functions: 0 creates an error, 2 destroys one, 11 schedules, 12 counts threads.
%Api = type { i64, ptr, %Version, ptr, [13 x ptr] }
%Extension = type { i64, i32, ptr, ptr }
%Metadata = type { i64, %Version, i32 }
%Request = type { i64, ptr, ptr, ptr, ptr }
; The next member, members done, threads holding the job, members, grain, buffers.
%Job = type { i64, i64, i64, i64, i64, [0 x ptr] }

; Each kernel's own module defines these.
@arguments = external constant i64
@results = external constant i64
@scratch_bytes = external constant i64
@no_memory = external constant i8
declare void @kernel(ptr, ptr, ptr, i64, i64, i64)

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i32 @usleep(i32)

; Counts %finished members as done, and returns the first of the next ones.
define i64 @claim(ptr %job, i64 %finished) #0 {
  %grain.p = getelementptr %Job, ptr %job, i32 0, i32 4
  %grain = load i64, ptr %grain.p
  %first = atomicrmw add ptr %job, i64 %grain monotonic
  %done.p = getelementptr %Job, ptr %job, i32 0, i32 1
  atomicrmw add ptr %done.p, i64 %finished release
  ret i64 %first
}

; Works until no member is left. Returns false if it got no scratch memory.
define internal i1 @work(ptr %job) #0 {
entry:
  %bytes = load i64, ptr @scratch_bytes
  %memory = call ptr @malloc(i64 %bytes)
  %none = icmp eq ptr %memory, null
  br i1 %none, label %failed, label %claiming
claiming:
  %members.p = getelementptr %Job, ptr %job, i32 0, i32 3
  %members = load i64, ptr %members.p
  %first = call i64 @claim(ptr %job, i64 0)
  %some = icmp slt i64 %first, %members
  br i1 %some, label %working, label %finished
working:
  %address = ptrtoint ptr %memory to i64
  %negated = sub i64 0, %address
  %padding = and i64 %negated, 63
  %scratch = getelementptr i8, ptr %memory, i64 %padding
  %grain.p = getelementptr %Job, ptr %job, i32 0, i32 4
  %grain = load i64, ptr %grain.p
  %buffers = getelementptr %Job, ptr %job, i32 0, i32 5
  $flush_subnormals
  call void @kernel(ptr %job, ptr %buffers, ptr %scratch, i64 %members, i64 %grain, i64 %first)
  $restore_subnormals
  br label %finished
finished:
  call void @free(ptr %memory)
  ret i1 true
failed:
  ret i1 false
}

define internal void @release(ptr %job) #0 {
entry:
  %holders.p = getelementptr %Job, ptr %job, i32 0, i32 2
  %holders = atomicrmw sub ptr %holders.p, i64 1 acq_rel
  %last = icmp eq i64 %holders, 1
  br i1 %last, label %freeing, label %end
freeing:
  call void @free(ptr %job)
  br label %end
end:
  ret void
}

define internal void @task(ptr %job) #0 {
  call i1 @work(ptr %job)
  call void @release(ptr %job)
  ret void
}

; Calls one of the API's functions, whose arguments all fit a %Request.
define internal ptr @request(ptr %api, i64 %function, ptr %a, ptr %b, ptr %c) #0 {
  %request = alloca %Request
  %r1 = insertvalue %Request { i64 40, ptr null, ptr null, ptr null, ptr null }, ptr %a, 2
  %r2 = insertvalue %Request %r1, ptr %b, 3
  %r3 = insertvalue %Request %r2, ptr %c, 4
  store %Request %r3, ptr %request
  %callee.p = getelementptr %Api, ptr %api, i32 0, i32 4, i64 %function
  %callee = load ptr, ptr %callee.p
  %error = call ptr %callee(ptr %request)
  ret ptr %error
}

; The same, for a function that may fail harmlessly. Returns whether it succeeded.
define internal i1 @attempt(ptr %api, i64 %function, ptr %a, ptr %b, ptr %c) #0 {
entry:
  %error = call ptr @request(ptr %api, i64 %function, ptr %a, ptr %b, ptr %c)
  %fine = icmp eq ptr %error, null
  br i1 %fine, label %end, label %destroying
destroying:
  call ptr @request(ptr %api, i64 2, ptr %error, ptr null, ptr null)
  br label %end
end:
  ret i1 %fine
}

define internal void @recruit(ptr %api, ptr %context, ptr %job, i64 %wanted) #0 {
entry:
  %pool.p = alloca i64
  store i64 0, ptr %pool.p
  %alone = icmp sle i64 %wanted, 1
  br i1 %alone, label %end, label %asking
asking:
  call i1 @attempt(ptr %api, i64 12, ptr %context, ptr %pool.p, ptr null)
  %pool = load i64, ptr %pool.p
  br label %test
test:
  %threads = phi i64 [1, %asking], [%more, %scheduling]
  %in.pool = icmp slt i64 %threads, %pool
  %in.wanted = icmp slt i64 %threads, %wanted
  %another = and i1 %in.pool, %in.wanted
  br i1 %another, label %scheduling, label %end
scheduling:
  %holders.p = getelementptr %Job, ptr %job, i32 0, i32 2
  atomicrmw add ptr %holders.p, i64 1 monotonic
  %more = add i64 %threads, 1
  %scheduled = call i1 @attempt(ptr %api, i64 11, ptr %context, ptr @task, ptr %job)
  br i1 %scheduled, label %test, label %refused
refused:
  call void @release(ptr %job)
  br label %end
end:
  ret void
}

; Copies the data pointers of a list of buffers.
define internal void @collect(ptr %list, ptr %into, i64 %count) #0 {
entry:
  %items.p = getelementptr %List, ptr %list, i32 0, i32 4
  %items = load ptr, ptr %items.p
  br label %loop
loop:
  %i = phi i64 [0, %entry], [%next, %loop]
  %item.p = getelementptr ptr, ptr %items, i64 %i
  %item = load ptr, ptr %item.p
  %data.p = getelementptr %Buffer, ptr %item, i32 0, i32 3
  %data = load ptr, ptr %data.p
  %slot = getelementptr ptr, ptr %into, i64 %i
  store ptr %data, ptr %slot
  %next = add i64 %i, 1
  %again = icmp slt i64 %next, %count
  br i1 %again, label %loop, label %end
end:
  ret void
}

define internal void @await(ptr %job, i64 %members) #0 {
entry:
  %done.p = getelementptr %Job, ptr %job, i32 0, i32 1
  br label %test
test:
  %tries = phi i64 [0, %entry], [%more, %yielding], [%tries, %sleeping]
  %done = load atomic i64, ptr %done.p acquire, align 8
  %all = icmp eq i64 %done, %members
  br i1 %all, label %end, label %waiting
waiting:
  %more = add i64 %tries, 1
  %soon = icmp slt i64 %tries, 2000
  br i1 %soon, label %yielding, label %sleeping
yielding:
  call i32 @sched_yield()
  br label %test
sleeping:
  call i32 @usleep(i32 50)
  br label %test
end:
  ret void
}

define ptr @handler(ptr %frame) #0 {
entry:
  %extension.p = getelementptr %Frame, ptr %frame, i32 0, i32 1
  %extension = load ptr, ptr %extension.p
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %calling, label %extended
extended:
  %kind.p = getelementptr %Extension, ptr %extension, i32 0, i32 1
  %kind = load i32, ptr %kind.p
  %asks = icmp eq i32 %kind, 1
  br i1 %asks, label %describing, label %calling
describing:
  %metadata.p = getelementptr %Extension, ptr %extension, i32 0, i32 3
  %metadata = load ptr, ptr %metadata.p
  %version.p = getelementptr %Metadata, ptr %metadata, i32 0, i32 1
  store %Version { i64 24, ptr null, i32 $major, i32 $minor }, ptr %version.p
  %traits.p = getelementptr %Metadata, ptr %metadata, i32 0, i32 2
  store i32 0, ptr %traits.p
  ret ptr null
calling:
  %api.p = getelementptr %Frame, ptr %frame, i32 0, i32 2
  %api = load ptr, ptr %api.p
  %argument.count = load i64, ptr @arguments
  %result.count = load i64, ptr @results
  %operand.count = add i64 %argument.count, 1
  %buffer.count = add i64 %argument.count, %result.count
  %job.end = getelementptr %Job, ptr null, i32 0, i32 5, i64 %buffer.count
  %job.size = ptrtoint ptr %job.end to i64
  %job = call ptr @malloc(i64 %job.size)
  %none = icmp eq ptr %job, null
  br i1 %none, label %exhausted, label %starting
starting:
  %operands = getelementptr %Frame, ptr %frame, i32 0, i32 5
  %buffers = getelementptr %Job, ptr %job, i32 0, i32 5
  call void @collect(ptr %operands, ptr %buffers, i64 %operand.count)
  ; The results' pointers follow the arguments', in the place of the last operand.
  %after = getelementptr ptr, ptr %buffers, i64 %argument.count
  %numbers.p = load ptr, ptr %after
  %results = getelementptr %Frame, ptr %frame, i32 0, i32 6
  call void @collect(ptr %results, ptr %after, i64 %result.count)
  %numbers = load [3 x i32], ptr %numbers.p
  %members.32 = extractvalue [3 x i32] %numbers, 0
  %threads.32 = extractvalue [3 x i32] %numbers, 1
  %grain.32 = extractvalue [3 x i32] %numbers, 2
  %members = zext i32 %members.32 to i64
  %threads = zext i32 %threads.32 to i64
  %grain = zext i32 %grain.32 to i64
  %h1 = insertvalue [5 x i64] [i64 0, i64 0, i64 1, i64 0, i64 0], i64 %members, 3
  %h2 = insertvalue [5 x i64] %h1, i64 %grain, 4
  store [5 x i64] %h2, ptr %job
  %context.p = getelementptr %Frame, ptr %frame, i32 0, i32 3
  %context = load ptr, ptr %context.p
  call void @recruit(ptr %api, ptr %context, ptr %job, i64 %threads)
  %worked = call i1 @work(ptr %job)
  br i1 %worked, label %waiting, label %abandoning
waiting:
  call void @await(ptr %job, i64 %members)
  call void @release(ptr %job)
  ret ptr null
abandoning:
  ; Takes what is left, so that no late task can, and waits for the rest.
  %claimed = atomicrmw add ptr %job, i64 %members monotonic
  %partly = icmp slt i64 %claimed, %members
  %expected = select i1 %partly, i64 %claimed, i64 %members
  call void @await(ptr %job, i64 %expected)
  call void @release(ptr %job)
  br label %exhausted
exhausted:
  %error = call ptr @request(ptr %api, i64 0, ptr @no_memory, ptr inttoptr (i64 8 to ptr), ptr null)
  ret ptr %error
}
