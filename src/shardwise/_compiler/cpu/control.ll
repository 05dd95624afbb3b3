; The block that the host shares with every kernel, and what kernels do with it.
;
; The host's side is in live/. A call that is stopped always fails, so XLA lets nothing
; read what it has half computed.

@control = global [$Control x i8] zeroinitializer, align $LINES
@stopped = private constant [$STOPPED_BYTES x i8] c"$STOPPED_TEXT\00"

declare i64 @pthread_self()
declare i64 @write(i32, ptr, i64)

define internal void @wake_host() #0 {
  %pipe = $get(@control, Control.pipe)
  %number = trunc i64 %pipe to i32
  call i64 @write(i32 %number, ptr @control, i64 1)
  ret void
}

define internal void @announce() #0 {
  %epoch.p = $field(@control, Control.epoch)
  atomicrmw add ptr %epoch.p, i64 1 seq_cst
  ret void
}

; The host watches only while there are calls. The first after each of its ticks wakes it,
; since the user may have just replaced SIGINT's handler.
define internal void @be_watched() #0 {
entry:
  %watch = $read(@control, Control.watch)
  %known = icmp eq i64 %watch, $BUSY
  br i1 %known, label %end, label %telling
telling:
  $publish(@control, Control.watch, $BUSY)
  call void @wake_host()
  br label %end
end:
  ret void
}

; For the host's own calls, which start with a %change of 1 and end with one of -1.
define void @count_call(i64 %change) #0 {
  %running.p = $field(@control, Control.running)
  atomicrmw add ptr %running.p, i64 %change seq_cst
  %thread = call i64 @pthread_self()
  %main = $get(@control, Control.main)
  %on_main = icmp eq i64 %thread, %main
  %own = select i1 %on_main, i64 %change, i64 0
  %inside.p = $field(@control, Control.inside)
  atomicrmw add ptr %inside.p, i64 %own seq_cst
  %time = call i64 @now()
  $publish(@control, Control.counted_at, %time)
  call void @be_watched()
  ret void
}

; Waits for the other devices of a program. If one of them is %stopping, all stop.
;
; A device that failed alone would leave the others in their next collective, until XLA
; aborted the process. Nobody waits for ever, though: a device that goes on does so for
; as long as some kernel runs. One word holds, from the lowest bit up: 16 bits for
; those that are here, 16 for those that are stopping, the last outcome, and a count.
define i64 @meet(i64 %devices, i1 %stopping) #0 {
entry:
  %step = select i1 %stopping, i64 65537, i64 1
  %patience = select i1 %stopping, i64 $PARKING, i64 $MEETING
  %began = call i64 @now()
  br label %arriving
arriving:
  %word = $read(@control, Control.meeting)
  %round = lshr i64 %word, 33
  %joined = add i64 %word, %step
  %here = and i64 %joined, 65535
  %last = icmp sge i64 %here, %devices
  %stoppers = and i64 %joined, 4294901760
  %some = icmp ne i64 %stoppers, 0
  %verdict = select i1 %some, i64 3, i64 2
  %doubled = shl i64 %round, 1
  %upper = add i64 %doubled, %verdict
  %closed = shl i64 %upper, 32
  %new = select i1 %last, i64 %closed, i64 %joined
  %arrived = $swap(@control, Control.meeting, %word, %new)
  br i1 %arrived, label %counted, label %arriving
counted:
  ; Spinning would be slower, as Linux often wakes the devices' threads on one core.
  br i1 %last, label %closing, label %waiting
closing:
  %own = select i1 %some, i64 $ALL_STOP, i64 $CAME_LAST
  ret i64 %own
waiting:
  %since = phi i64 [%began, %counted], [%from, %yielding], [%from, %sleeping], [%from, %withdrawing]
  %state = $read(@control, Control.meeting)
  %current = lshr i64 %state, 33
  %open = icmp eq i64 %current, %round
  br i1 %open, label %timing, label %released
released:
  %bit = and i64 %state, 4294967296
  %stop = icmp ne i64 %bit, 0
  %told = select i1 %stop, i64 $ALL_STOP, i64 $ALL_GO
  ret i64 %told
timing:
  %time = call i64 @now()
  %running = $read(@control, Control.running)
  %idle = icmp eq i64 %running, 0
  %counting = or i1 %idle, %stopping
  %from = select i1 %counting, i64 %since, i64 %time
  %waited = sub i64 %time, %from
  %over = icmp sgt i64 %waited, %patience
  br i1 %over, label %withdrawing, label %pausing
withdrawing:
  %without = sub i64 %state, %step
  %withdrawn = $swap(@control, Control.meeting, %state, %without)
  br i1 %withdrawn, label %alone, label %waiting
alone:
  ret i64 $LEFT_ALONE
pausing:
  %spent = sub i64 %time, %began
  %soon = icmp slt i64 %spent, $WITHIN_CALLS
  br i1 %soon, label %yielding, label %sleeping
yielding:
  call i32 @sched_yield()
  br label %waiting
sleeping:
  ; A nap of a 64th of the wait so far delays the device by little.
  %part = udiv i64 %spent, 64000
  %nap = call i64 @llvm.smin.i64(i64 %part, i64 5000)
  %microseconds = trunc i64 %nap to i32
  call i32 @usleep(i32 %microseconds)
  br label %waiting
}

; Does what the host has ordered. Returns whether the job is stopped.
define internal i1 @heed(ptr %job) #0 {
entry:
  %stopped = $read(%job, Job.stopped)
  %before = icmp ne i64 %stopped, 0
  %first = $read(@control, Control.order)
  %calm = icmp eq i64 %first, $GO
  %known = or i1 %before, %calm
  br i1 %known, label %unchanged, label %ordered
unchanged:
  ret i1 %before
ordered:
  %thread = call i64 @pthread_self()
  %main = $get(@control, Control.main)
  %on_main = icmp eq i64 %thread, %main
  %asked = icmp eq i64 %first, $ASK
  %able = and i1 %asked, %on_main
  br i1 %able, label %answering, label %deciding
answering:
  call void @run_handlers()
  br label %deciding
deciding:
  %order = $read(@control, Control.order)
  %due = icmp sge i64 %order, $STOP
  br i1 %due, label %counting, label %no
counting:
  %launch = $get(%job, Job.launch)
  %devices = $get(%launch, Launch.devices)
  %several = icmp sgt i64 %devices, 1
  br i1 %several, label %choosing, label %stopping
choosing:
  ; One thread speaks for a device.
  %caller = $get(%job, Job.thread)
  %speaks = icmp eq i64 %thread, %caller
  br i1 %speaks, label %timing, label %no
timing:
  %time = call i64 @now()
  %after = $get(%job, Job.parks_after)
  %ready = icmp sge i64 %time, %after
  br i1 %ready, label %meeting, label %no
meeting:
  %outcome = call i64 @meet(i64 %devices, i1 true)
  %agreed = icmp eq i64 %outcome, $ALL_STOP
  %forced = icmp eq i64 %order, $FORCE
  %settled = or i1 %agreed, %forced
  br i1 %settled, label %stopping, label %refusing
refusing:
  %left = call i64 @now()
  %later = add i64 %left, $UNPARKED
  $set(%job, Job, parks_after = i64 %later)
  $publish(@control, Control.refused, 1)
  br label %no
no:
  ret i1 false
stopping:
  $publish(%job, Job.stopped, 1)
  call void @announce()
  ret i1 true
}

define internal ptr @meter_of(ptr %launch) #0 {
  %number = $get(%launch, Launch.meter)
  %meters = $field(@control, Control.meters)
  %meter = getelementptr [$Meter x i8], ptr %meters, i64 %number
  ret ptr %meter
}

; Adds a share of a call to its meter. Meter 0 stands for none.
define internal void @credit(ptr %launch, double %share) #0 {
entry:
  %number = $get(%launch, Launch.meter)
  %none = icmp eq i64 %number, 0
  br i1 %none, label %end, label %adding
adding:
  %meter = call ptr @meter_of(ptr %launch)
  %worth = $get(%launch, Launch.worth)
  %amount = fmul double %share, %worth
  %done.p = $field(%meter, Meter.done)
  atomicrmw fadd ptr %done.p, double %amount monotonic
  $publish(%meter, Meter.touched, 1)
  br label %end
end:
  ret void
}

; In members: the leader's own work has reached %position, or a part of it has made a
; %gain. Progress never falls.
define void @advance(ptr %leader, double %position, double %gain) #0 {
entry:
  %job = $get(%leader, Leader.job)
  %launch = $get(%job, Job.launch)
  %number = $get(%launch, Launch.meter)
  %none = icmp eq i64 %number, 0
  br i1 %none, label %end, label %adding
adding:
  %own.p = $field(%leader, Leader.reported)
  %reported = load atomic double, ptr %own.p monotonic, align 8
  %lead = fsub double %position, %reported
  %ahead = fcmp ogt double %lead, %gain
  %new = select i1 %ahead, double %lead, double %gain
  atomicrmw fadd ptr %own.p, double %new monotonic
  %members = $get(%job, Job.members)
  %all = sitofp i64 %members to double
  %share = fdiv double %new, %all
  %all.p = $field(%job, Job.reported)
  atomicrmw fadd ptr %all.p, double %share monotonic
  call void @credit(ptr %launch, double %share)
  br label %end
end:
  ret void
}

; What a kernel calls when the epoch has changed. It must return if this is true.
define i1 @poll(ptr %leader, double %position, double %gain) #0 {
  call void @advance(ptr %leader, double %position, double %gain)
  %job = $get(%leader, Leader.job)
  %stopped = call i1 @heed(ptr %job)
  ret i1 %stopped
}

; Starts a job, which `@close_job` must end. Returns whether it is stopped already. A
; tiny kernel takes 0.2 microseconds in all, so the usual way makes no call.
define internal i1 @open_job(ptr %job, ptr %launch) #0 {
entry:
  %thread = call i64 @pthread_self()
  $set(%job, Job, launch = ptr %launch, thread = i64 %thread)
  $set(%job, Job, stopped = i64 0, parks_after = i64 0, reported = double 0.0)
  %running.p = $field(@control, Control.running)
  atomicrmw add ptr %running.p, i64 1 seq_cst
  %watch = $read(@control, Control.watch)
  %order = $read(@control, Control.order)
  %meter = $get(%launch, Launch.meter)
  %unknown = xor i64 %watch, $BUSY
  %wanted = or i64 %order, %meter
  %any = or i64 %unknown, %wanted
  %usual = icmp eq i64 %any, 0
  br i1 %usual, label %end, label %telling
end:
  ret i1 false
telling:
  call void @be_watched()
  call void @credit(ptr %launch, double 0.0)
  %stopped = call i1 @heed(ptr %job)
  ret i1 %stopped
}

define internal ptr @interruption(ptr %api) #0 {
  %request = alloca [$Error_Create_Args x i8], align 8
  %stops.p = $field(@control, Control.stops)
  atomicrmw add ptr %stops.p, i64 1 seq_cst
  %error = $ask(%request, Error_Create, message = ptr @stopped, errc = i32 $Error_Code_CANCELLED)
  ret ptr %error
}

; The error of a job that was stopped, or null.
define internal ptr @close_job(ptr %api, ptr %job) #0 {
entry:
  %stopped = $read(%job, Job.stopped)
  %whole = icmp eq i64 %stopped, 0
  br i1 %whole, label %finished, label %failing
finished:
  %launch = $get(%job, Job.launch)
  %meter = $get(%launch, Launch.meter)
  %none = icmp eq i64 %meter, 0
  br i1 %none, label %end, label %crediting
crediting:
  %reported = $get(%job, Job.reported)
  %rest = fsub double 1.0, %reported
  call void @credit(ptr %launch, double %rest)
  br label %end
failing:
  %interruption = call ptr @interruption(ptr %api)
  br label %end
end:
  %error = phi ptr [null, %finished], [null, %crediting], [%interruption, %failing]
  %running.p = $field(@control, Control.running)
  atomicrmw sub ptr %running.p, i64 1 seq_cst
  ret ptr %error
}

; Every call's last operand is a `Launch`.
define internal ptr @launch_of(ptr %frame) #0 {
  %count.p = $field(%frame, CallFrame.args.size)
  %count = load i64, ptr %count.p
  %operands.p = $field(%frame, CallFrame.args.args)
  %operands = load ptr, ptr %operands.p
  %last = sub i64 %count, 1
  %operand.p = getelementptr ptr, ptr %operands, i64 %last
  %operand = load ptr, ptr %operand.p
  %launch = $get(%operand, Buffer.data)
  ret ptr %launch
}

; The next three are FFI handlers, for calls between kernels that compute nothing.

; XLA has done some work of its own.
define ptr @checkpoint(ptr %frame) #0 {
entry:
  %job = alloca [$Job x i8], align 64
  %described = call i1 @describe(ptr %frame)
  br i1 %described, label %end, label %calling
calling:
  %api = $get(%frame, CallFrame.api)
  %launch = call ptr @launch_of(ptr %frame)
  call i1 @open_job(ptr %job, ptr %launch)
  %error = call ptr @close_job(ptr %api, ptr %job)
  ret ptr %error
end:
  ret ptr null
}

; A device that has finished waits here, where it can be stopped, for those that have not.
define ptr @gather(ptr %frame) #0 {
entry:
  %described = call i1 @describe(ptr %frame)
  br i1 %described, label %end, label %calling
calling:
  %launch = call ptr @launch_of(ptr %frame)
  %devices = $get(%launch, Launch.devices)
  %outcome = call i64 @meet(i64 %devices, i1 false)
  %stop = icmp eq i64 %outcome, $ALL_STOP
  br i1 %stop, label %failing, label %end
failing:
  %api = $get(%frame, CallFrame.api)
  %error = call ptr @interruption(ptr %api)
  ret ptr %error
end:
  ret ptr null
}

; A call with a bar has ended. It waits until that is drawn, so that what the user prints
; next comes after it.
define ptr @finish(ptr %frame) #0 {
entry:
  %described = call i1 @describe(ptr %frame)
  br i1 %described, label %end, label %calling
calling:
  %launch = call ptr @launch_of(ptr %frame)
  %devices = $get(%launch, Launch.devices)
  %outcome = call i64 @meet(i64 %devices, i1 false)
  switch i64 %outcome, label %ending [i64 $ALL_STOP, label %failing i64 $ALL_GO, label %end]
failing:
  %api = $get(%frame, CallFrame.api)
  %error = call ptr @interruption(ptr %api)
  ret ptr %error
ending:
  call void @be_watched()
  %meter = call ptr @meter_of(ptr %launch)
  $publish(%meter, Meter.done, 0)
  $publish(%meter, Meter.touched, 0)
  %ended.p = $field(%meter, Meter.ended)
  %earlier = atomicrmw add ptr %ended.p, i64 1 seq_cst
  %hurried = $read(%meter, Meter.hurried)
  %pipe = $get(@control, Control.pipe)
  %unhurried = icmp eq i64 %hurried, 0
  %watched = icmp sge i64 %pipe, 0
  ; If the last end is not drawn yet, the terminal is stuck.
  %so_far = $read(%meter, Meter.drawn)
  %prompt = icmp sge i64 %so_far, %earlier
  %wanted = and i1 %unhurried, %prompt
  %shown = and i1 %wanted, %watched
  br i1 %shown, label %waking, label %end
waking:
  call void @wake_host()
  br label %waiting
waiting:
  %naps = phi i64 [0, %waking], [%more, %waiting]
  call i32 @usleep(i32 100)
  %more = add i64 %naps, 1
  %drawn = $read(%meter, Meter.drawn)
  %due = icmp sle i64 %drawn, %earlier
  %patient = icmp slt i64 %naps, $DRAWING_NAPS
  %again = and i1 %due, %patient
  br i1 %again, label %waiting, label %end
end:
  ret ptr null
}
