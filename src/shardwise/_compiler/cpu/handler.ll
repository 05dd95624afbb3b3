; The one XLA FFI handler, which runs every kernel and is never unloaded.
;
; handler.py fills in what starts with a dollar sign, from the structures of abi.py.
;
; Workers claim members from an atomic counter. The calling thread works too, and waits
; only for members that are claimed, never for a task that has not started. A late task
; finds nothing to claim, and so touches no buffer. The last thread to leave a job frees
; it, and until then the job keeps its kernel loaded.

; The loader sets these.
@loader = global ptr null
@type_id = global [$TypeId x i8] zeroinitializer, align 8
@type_info = global [$TypeInfo x i8] zeroinitializer, align 8

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i32 @usleep(i32)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)

; Counts %finished members as done, and returns the first of the next ones.
define i64 @claim(ptr %job, i64 %finished) #0 {
  %grain.p = $field(%job, Job.grain)
  %grain = load i64, ptr %grain.p
  %next.p = $field(%job, Job.next)
  %first = atomicrmw add ptr %next.p, i64 %grain monotonic
  %done.p = $field(%job, Job.done)
  atomicrmw add ptr %done.p, i64 %finished release
  ret i64 %first
}

; XLA calls this as it destroys an executable: on any thread, even after Python has ended.
define void @let_go(ptr %kernel) #0 {
  %balance.p = $field(%kernel, Kernel.balance)
  atomicrmw sub ptr %balance.p, i64 1 seq_cst
  ret void
}

; Works until no member is left. Returns false if it got no scratch memory.
define internal i1 @work(ptr %job) #0 {
entry:
  %kernel.p = $field(%job, Job.kernel)
  %kernel = load ptr, ptr %kernel.p
  %bytes.p = $field(%kernel, Kernel.scratch_bytes)
  %bytes = load i64, ptr %bytes.p
  %memory = call ptr @malloc(i64 %bytes)
  %none = icmp eq ptr %memory, null
  br i1 %none, label %failed, label %claiming
claiming:
  %members.p = $field(%job, Job.members)
  %members = load i64, ptr %members.p
  %first = call i64 @claim(ptr %job, i64 0)
  %some = icmp slt i64 %first, %members
  br i1 %some, label %working, label %finished
working:
  %address = ptrtoint ptr %memory to i64
  %negated = sub i64 0, %address
  %padding = urem i64 %negated, $ALIGNMENT
  %scratch = getelementptr i8, ptr %memory, i64 %padding
  %grain.p = $field(%job, Job.grain)
  %grain = load i64, ptr %grain.p
  %buffers = $field(%job, Job.buffers)
  %function.p = $field(%kernel, Kernel.function)
  %function = load ptr, ptr %function.p
  $flush_subnormals
  call void %function(ptr %job, ptr %buffers, ptr %scratch, i64 %members, i64 %grain, i64 %first)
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
  %holders.p = $field(%job, Job.holders)
  %holders = atomicrmw sub ptr %holders.p, i64 1 acq_rel
  %last = icmp eq i64 %holders, 1
  br i1 %last, label %freeing, label %end
freeing:
  %kernel.p = $field(%job, Job.kernel)
  %kernel = load ptr, ptr %kernel.p
  call void @let_go(ptr %kernel)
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

; Destroys an error that does no harm. Returns whether there was none.
define internal i1 @succeeded(ptr %api, ptr %error) #0 {
entry:
  %request = alloca [$Error_Destroy_Args x i8], align 8
  %fine = icmp eq ptr %error, null
  br i1 %fine, label %end, label %destroying
destroying:
  %ignored = $ask(%request, Error_Destroy, error = ptr %error)
  br label %end
end:
  ret i1 %fine
}

define internal void @recruit(ptr %api, ptr %context, ptr %job, i64 %wanted) #0 {
entry:
  %counting = alloca [$ThreadPool_NumThreads_Args x i8], align 8
  %request = alloca [$ThreadPool_Schedule_Args x i8], align 8
  %pool.p = alloca i64
  store i64 0, ptr %pool.p
  %alone = icmp sle i64 %wanted, 1
  br i1 %alone, label %end, label %asking
asking:
  %no.pool = $ask(%counting, ThreadPool_NumThreads, ctx = ptr %context, num_threads = ptr %pool.p)
  call i1 @succeeded(ptr %api, ptr %no.pool)
  %pool = load i64, ptr %pool.p
  br label %test
test:
  %threads = phi i64 [1, %asking], [%more, %scheduling]
  %in.pool = icmp slt i64 %threads, %pool
  %in.wanted = icmp slt i64 %threads, %wanted
  %another = and i1 %in.pool, %in.wanted
  br i1 %another, label %scheduling, label %end
scheduling:
  %holders.p = $field(%job, Job.holders)
  atomicrmw add ptr %holders.p, i64 1 monotonic
  %more = add i64 %threads, 1
  %error = $ask(%request, ThreadPool_Schedule, ctx = ptr %context, task = ptr @task, data = ptr %job)
  %scheduled = call i1 @succeeded(ptr %api, ptr %error)
  br i1 %scheduled, label %test, label %refused
refused:
  call void @release(ptr %job)
  br label %end
end:
  ret void
}

; Copies the data pointers of a list of buffers.
define internal void @collect(ptr %items.p, ptr %into, i64 %count) #0 {
entry:
  %items = load ptr, ptr %items.p
  br label %loop
loop:
  %i = phi i64 [0, %entry], [%next, %loop]
  %item.p = getelementptr ptr, ptr %items, i64 %i
  %item = load ptr, ptr %item.p
  %data.p = $field(%item, Buffer.data)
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
  %done.p = $field(%job, Job.done)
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

; Answers if XLA only asks what the handler is, and returns whether it did.
define internal i1 @describe(ptr %frame) #0 {
entry:
  %extension.p = $field(%frame, CallFrame.extension_start)
  %extension = load ptr, ptr %extension.p
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %no, label %extended
extended:
  %kind.p = $field(%extension, Metadata_Extension.extension_base.type)
  %kind = load i32, ptr %kind.p
  %asks = icmp eq i32 %kind, $Extension_Metadata
  br i1 %asks, label %describing, label %no
describing:
  %metadata.p = $field(%extension, Metadata_Extension.metadata)
  %metadata = load ptr, ptr %metadata.p
  %version = $field(%metadata, Metadata.api_version)
  $set(%version, Api_Version, struct_size = i64 $Api_Version, extension_start = ptr null)
  $set(%version, Api_Version, major_version = i32 $API_MAJOR, minor_version = i32 $API_MINOR)
  $set(%metadata, Metadata, traits = i32 0)
  ret i1 true
no:
  ret i1 false
}

; XLA calls this for each call of a kernel in an executable that it builds or loads. The
; loader gets a thread of its own: on the main thread, Python would raise a Ctrl-C from
; during the compilation inside the loader, where it would be lost.
define ptr @instantiate(ptr %frame) #0 {
entry:
  %loading = alloca [$Loading x i8], align 8
  %thread.p = alloca i64
  $set(%loading, Loading, frame = ptr %frame, error = ptr null)
  %described = call i1 @describe(ptr %frame)
  br i1 %described, label %end, label %starting
starting:
  %loader = load ptr, ptr @loader
  %status = call i32 @pthread_create(ptr %thread.p, ptr null, ptr %loader, ptr %loading)
  %started = icmp eq i32 %status, 0
  br i1 %started, label %joining, label %alone
joining:
  %thread = load i64, ptr %thread.p
  call i32 @pthread_join(i64 %thread, ptr null)
  br label %end
alone:
  call void %loader(ptr %loading)
  br label %end
end:
  %error.p = $field(%loading, Loading.error)
  %error = load ptr, ptr %error.p
  ret ptr %error
}

define ptr @execute(ptr %frame) #0 {
entry:
  %finding = alloca [$State_Get_Args x i8], align 8
  %request = alloca [$Error_Create_Args x i8], align 8
  %described = call i1 @describe(ptr %frame)
  br i1 %described, label %end, label %calling
calling:
  %api.p = $field(%frame, CallFrame.api)
  %api = load ptr, ptr %api.p
  %context.p = $field(%frame, CallFrame.ctx)
  %context = load ptr, ptr %context.p
  %missing = $ask(%finding, State_Get, ctx = ptr %context, stage = i32 $ExecutionStage_INSTANTIATE, type_id = ptr @type_id, state = ptr null)
  %found = icmp eq ptr %missing, null
  br i1 %found, label %allocating, label %lost
lost:
  ret ptr %missing
allocating:
  %kernel.p = $field(%finding, State_Get_Args.state)
  %kernel = load ptr, ptr %kernel.p
  %argument.count.p = $field(%kernel, Kernel.arguments)
  %argument.count = load i64, ptr %argument.count.p
  %result.count.p = $field(%kernel, Kernel.results)
  %result.count = load i64, ptr %result.count.p
  %operand.count = add i64 %argument.count, 1
  %buffer.count = add i64 %argument.count, %result.count
  %job.fixed = $field(null, Job.buffers)
  %job.end = getelementptr ptr, ptr %job.fixed, i64 %buffer.count
  %job.size = ptrtoint ptr %job.end to i64
  %job = call ptr @malloc(i64 %job.size)
  %none = icmp eq ptr %job, null
  br i1 %none, label %exhausted, label %starting
starting:
  %balance.p = $field(%kernel, Kernel.balance)
  atomicrmw add ptr %balance.p, i64 1 monotonic
  %operands = $field(%frame, CallFrame.args.args)
  %buffers = $field(%job, Job.buffers)
  call void @collect(ptr %operands, ptr %buffers, i64 %operand.count)
  ; The results' pointers follow the arguments', in the place of the last operand.
  %after = getelementptr ptr, ptr %buffers, i64 %argument.count
  %launch = load ptr, ptr %after
  %results = $field(%frame, CallFrame.rets.rets)
  call void @collect(ptr %results, ptr %after, i64 %result.count)
  %members.p = $field(%launch, Launch.members)
  %threads.p = $field(%launch, Launch.threads)
  %grain.p = $field(%launch, Launch.grain)
  %members.32 = load i32, ptr %members.p
  %threads.32 = load i32, ptr %threads.p
  %grain.32 = load i32, ptr %grain.p
  %members = zext i32 %members.32 to i64
  %threads = zext i32 %threads.32 to i64
  %grain = zext i32 %grain.32 to i64
  $set(%job, Job, next = i64 0, done = i64 0, holders = i64 1)
  $set(%job, Job, members = i64 %members, grain = i64 %grain, kernel = ptr %kernel)
  call void @recruit(ptr %api, ptr %context, ptr %job, i64 %threads)
  %worked = call i1 @work(ptr %job)
  br i1 %worked, label %waiting, label %abandoning
waiting:
  call void @await(ptr %job, i64 %members)
  call void @release(ptr %job)
  br label %end
end:
  ret ptr null
abandoning:
  ; Takes what is left, so that no late task can, and waits for the rest.
  %next.p = $field(%job, Job.next)
  %claimed = atomicrmw add ptr %next.p, i64 %members monotonic
  %partly = icmp slt i64 %claimed, %members
  %expected = select i1 %partly, i64 %claimed, i64 %members
  call void @await(ptr %job, i64 %expected)
  call void @release(ptr %job)
  br label %exhausted
exhausted:
  %message.p = $field(%kernel, Kernel.no_memory)
  %message = load ptr, ptr %message.p
  %error = $ask(%request, Error_Create, message = ptr %message, errc = i32 $Error_Code_RESOURCE_EXHAUSTED)
  ret ptr %error
}
