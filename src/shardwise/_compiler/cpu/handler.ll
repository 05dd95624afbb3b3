; The one XLA FFI handler, which runs every kernel and is never unloaded.
;
; handler.py fills in what starts with a dollar sign, from the structures of abi.py, and
; adds teams.ll and cores.ll for threads, scratch.ll for their memory, and control.ll
; and signals.ll for the host. No thread touches a job or its kernel after the call has
; returned.

; The loader sets these.
@loader = global ptr null
@type_id = global [$TypeId x i8] zeroinitializer, align 8
@type_info = global [$TypeInfo x i8] zeroinitializer, align 8

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)

; Returns the first of the thread's next members, or a number past the last.
define i64 @claim(ptr %leader) #0 {
entry:
  %job = $get(%leader, Leader.job)
  %members = $get(%job, Job.members)
  %grain = $get(%job, Job.grain)
  %fixed = $get(%job, Job.fixed)
  %counting = icmp eq i64 %fixed, 0
  br i1 %counting, label %claiming, label %none
claiming:
  %next.p = $field(%job, Job.next)
  %first = atomicrmw add ptr %next.p, i64 %grain monotonic
  ret i64 %first
none:
  ret i64 %members
}

; XLA calls this as it destroys an executable: on any thread, even after Python has ended.
define void @let_go(ptr %kernel) #0 {
  %balance.p = $field(%kernel, Kernel.balance)
  atomicrmw sub ptr %balance.p, i64 1 seq_cst
  ret void
}

; Does the share of the threads from %start up to %stop.
define internal void @work(ptr %job, ptr %scratch, i64 %start, i64 %stop) #0 {
entry:
  %leader = alloca [$Leader x i8], align 8
  $set(%leader, Leader, job = ptr %job, team = ptr null, patience = i64 $WITHIN_CALLS, reported = double 0.0)
  %members = $get(%job, Job.members)
  %grain = $get(%job, Job.grain)
  %fixed = $get(%job, Job.fixed)
  %counting = icmp eq i64 %fixed, 0
  %shares = sub i64 %stop, %start
  %claimed = call i64 @claim(ptr %leader)
  %own = mul i64 %start, %grain
  %joined = mul i64 %shares, %grain
  %first = select i1 %counting, i64 %claimed, i64 %own
  %portion = select i1 %counting, i64 %grain, i64 %joined
  %some = icmp slt i64 %first, %members
  %stopped = $read(%job, Job.stopped)
  %going = icmp eq i64 %stopped, 0
  %due = and i1 %some, %going
  br i1 %due, label %working, label %end
working:
  %kernel = $get(%job, Job.kernel)
  %function = $get(%kernel, Kernel.function)
  %buffers = $get(%job, Job.buffers)
  %shared = $get(%job, Job.shared)
  call void %function(ptr %leader, ptr %buffers, ptr %scratch, ptr %shared, i64 %members, i64 %portion, i64 %first)
  call void @dismiss(ptr %leader)
  ; Only a kernel that splits its loops has cores to pass on.
  %cores = $get(%job, Job.cores)
  %splits = icmp sgt i64 %cores, 1
  br i1 %splits, label %leaving, label %end
leaving:
  %working.p = $field(%job, Job.working)
  atomicrmw sub ptr %working.p, i64 %shares monotonic
  br label %end
end:
  ret void
}

; Runs all members. %shared holds what the kernel's prologue has computed for them.
define void @run_members(ptr %caller, ptr %shared) #0 {
entry:
  %held = alloca [$Scratch x i8], align 8
  %stack = alloca [$STACK_BYTES x i8], align $ALIGNMENT
  %job = $get(%caller, Leader.job)
  %kernel = $get(%job, Job.kernel)
  %bytes = $get(%kernel, Kernel.scratch_bytes)
  $set(%held, Scratch, memory = ptr null, bytes = i64 0)
  ; `malloc` would be a tenth of a tiny kernel's time.
  %small = icmp sle i64 %bytes, $STACK_BYTES
  br i1 %small, label %running, label %reserving
reserving:
  %heap = call ptr @reserve(ptr %held, i64 %bytes)
  %none = icmp eq ptr %heap, null
  br i1 %none, label %end, label %running
running:
  %scratch = phi ptr [%stack, %entry], [%heap, %reserving]
  %threads = $get(%job, Job.threads)
  %nanoseconds = $get(%job, Job.nanoseconds)
  $set(%job, Job, shared = ptr %shared, working = i64 %threads, ran = i64 1)
  ; The team is taken again, as one whose helpers have nothing more to wait for.
  call void @dismiss(ptr %caller)
  $set(%caller, Leader, team = ptr null, patience = i64 $BETWEEN_CALLS)
  call void @divide(ptr %caller, ptr @work, ptr %job, ptr %scratch, i64 %bytes, i64 %threads, i64 %nanoseconds, i64 %threads)
  br i1 %small, label %end, label %freeing
freeing:
  call void @give_back(ptr %held)
  br label %end
end:
  ret void
}

define internal void @run(ptr %job) #0 {
entry:
  %caller = alloca [$Leader x i8], align 8
  %held = alloca [$Scratch x i8], align 8
  $flush_subnormals
  $set(%caller, Leader, job = ptr %job, team = ptr null, patience = i64 $WITHIN_CALLS, reported = double 0.0)
  %kernel = $get(%job, Job.kernel)
  %prologue = $get(%kernel, Kernel.prologue)
  %plain = icmp eq ptr %prologue, null
  br i1 %plain, label %direct, label %preparing
direct:
  call void @run_members(ptr %caller, ptr null)
  br label %end
preparing:
  %bytes = $get(%kernel, Kernel.scratch_bytes)
  $set(%held, Scratch, memory = ptr null, bytes = i64 0)
  %scratch = call ptr @reserve(ptr %held, i64 %bytes)
  %none = icmp eq ptr %scratch, null
  br i1 %none, label %end, label %sharing
sharing:
  %buffers = $get(%job, Job.buffers)
  %members = $get(%job, Job.members)
  call void %prologue(ptr %caller, ptr %buffers, ptr %scratch, i64 %members)
  call void @give_back(ptr %held)
  br label %end
end:
  call void @dismiss(ptr %caller)
  $restore_subnormals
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

; How many threads can work at once: as many as XLA's pool has, if any are %wanted.
define internal i64 @pool_size(ptr %api, ptr %context, i1 %wanted) #0 {
entry:
  %request = alloca [$ThreadPool_NumThreads_Args x i8], align 8
  %count.p = alloca i64
  br i1 %wanted, label %asking, label %alone
asking:
  store i64 1, ptr %count.p
  %error = $ask(%request, ThreadPool_NumThreads, ctx = ptr %context, num_threads = ptr %count.p)
  call i1 @succeeded(ptr %api, ptr %error)
  %count = load i64, ptr %count.p
  %seated = call i64 @llvm.smin.i64(i64 %count, i64 $SEATS)
  ret i64 %seated
alone:
  ret i64 1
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
  %job = alloca [$Job x i8], align 64
  %described = call i1 @describe(ptr %frame)
  br i1 %described, label %end, label %calling
calling:
  %api = $get(%frame, CallFrame.api)
  %context = $get(%frame, CallFrame.ctx)
  %missing = $ask(%finding, State_Get, ctx = ptr %context, stage = i32 $ExecutionStage_INSTANTIATE, type_id = ptr @type_id, state = ptr null)
  %found = icmp eq ptr %missing, null
  br i1 %found, label %starting, label %lost
lost:
  ret ptr %missing
starting:
  %kernel = $get(%finding, State_Get_Args.state)
  %argument.count = $get(%kernel, Kernel.arguments)
  %result.count = $get(%kernel, Kernel.results)
  %operand.count = add i64 %argument.count, 1
  %buffer.count = add i64 %argument.count, %result.count
  %buffers = alloca ptr, i64 %buffer.count
  %operands = $field(%frame, CallFrame.args.args)
  call void @collect(ptr %operands, ptr %buffers, i64 %operand.count)
  ; The results' pointers follow the arguments', in the place of the last operand.
  %after = getelementptr ptr, ptr %buffers, i64 %argument.count
  %launch = load ptr, ptr %after
  %results = $field(%frame, CallFrame.rets.rets)
  call void @collect(ptr %results, ptr %after, i64 %result.count)
  %members = $get(%launch, Launch.members)
  %threads = $get(%launch, Launch.threads)
  %grain = $get(%launch, Launch.grain)
  %cores = $get(%launch, Launch.cores)
  %nanoseconds = $get(%launch, Launch.nanoseconds)
  %most = mul i64 %threads, %cores
  %several = icmp sgt i64 %most, 1
  %pool = call i64 @pool_size(ptr %api, ptr %context, i1 %several)
  %covered = mul i64 %threads, %grain
  %once = icmp sge i64 %covered, %members
  %fixed = zext i1 %once to i64
  $set(%job, Job, api = ptr %api, context = ptr %context, kernel = ptr %kernel, buffers = ptr %buffers)
  $set(%job, Job, members = i64 %members, threads = i64 %threads, grain = i64 %grain, fixed = i64 %fixed)
  $set(%job, Job, cores = i64 %cores, pool = i64 %pool, nanoseconds = i64 %nanoseconds)
  $set(%job, Job, next = i64 0, working = i64 1, ran = i64 0)
  %stopped = call i1 @open_job(ptr %job, ptr %launch)
  br i1 %stopped, label %closing, label %running
running:
  $set(%job, Job, calls = [$Calls x i8] zeroinitializer)
  call void @run(ptr %job)
  br label %closing
closing:
  %interruption = call ptr @close_job(ptr %api, ptr %job)
  %whole = icmp eq ptr %interruption, null
  br i1 %whole, label %checking, label %interrupted
interrupted:
  ret ptr %interruption
checking:
  %ran = $get(%job, Job.ran)
  %failed = icmp eq i64 %ran, 0
  br i1 %failed, label %exhausted, label %end
end:
  ret ptr null
exhausted:
  %message = $get(%kernel, Kernel.no_memory)
  %error = $ask(%request, Error_Create, message = ptr %message, errc = i32 $Error_Code_RESOURCE_EXHAUSTED)
  ret ptr %error
}
