; Runs the independent units of a loop on several of XLA's threads.
;
; A leader takes a team, and posts a part of the loop at each of the team's seats. It
; works too, takes back the parts that nobody has started, and waits only for those under
; way. So it ends even if the pool is full, or has one thread.
;
; A helper is a task that watches one seat. It lingers there for the next post, which
; spares a wake-up and gives it the same part of the data, and then leaves. Teams are
; never freed, and a helper touches nothing else until it has claimed a post. So a late
; one does no harm.

@teams = internal global ptr null
; Kernels that call the host have teams of their own, whose helpers come from @hire.
@hired = internal global ptr null

declare ptr @aligned_alloc(i64, i64)
declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_yield()
declare i32 @usleep(i32)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
declare i64 @llvm.smin.i64(i64, i64)

define internal i64 @now() #0 {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 $CLOCK, ptr %time)
  %seconds = load i64, ptr %time
  %rest.p = getelementptr i64, ptr %time, i64 1
  %rest = load i64, ptr %rest.p
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %rest
  ret i64 %now
}

; Spins for some microseconds at most. Returns whether the seat's state is now %wanted.
define internal i1 @watch(ptr %seat, i64 %wanted, i64 %turns) #0 {
entry:
  %state.p = $field(%seat, Seat.state)
  br label %look
look:
  %turn = phi i64 [0, %entry], [%next, %pausing]
  %state = load atomic i64, ptr %state.p acquire, align 8
  %found = icmp eq i64 %state, %wanted
  %over = icmp eq i64 %turn, %turns
  %done = or i1 %found, %over
  br i1 %done, label %end, label %pausing
pausing:
  $pause
  %next = add i64 %turn, 1
  br label %look
end:
  ret i1 %found
}

; The first team that has no leader, or null if there is no memory for another.
define internal ptr @take_team(ptr %job, i64 %patience) #0 {
entry:
  %calls = call i1 @calls_host(ptr %job)
  %list = select i1 %calls, ptr @hired, ptr @teams
  br label %look
look:
  %link = phi ptr [%list, %entry], [%following, %trying], [%link, %linking], [%link, %late]
  %team = load atomic ptr, ptr %link acquire, align 8
  %last = icmp eq ptr %team, null
  br i1 %last, label %founding, label %trying
trying:
  %following = $field(%team, Team.following)
  %taken = $swap(%team, Team.taken, 0, 1)
  br i1 %taken, label %found, label %look
found:
  $publish(%team, Team.patience, %patience)
  ret ptr %team
founding:
  %new = call ptr @aligned_alloc(i64 $LINES, i64 $Team)
  %none = icmp eq ptr %new, null
  br i1 %none, label %failed, label %linking
linking:
  call void @llvm.memset.p0.i64(ptr %new, i8 0, i64 $Team, i1 false)
  %outcome = cmpxchg ptr %link, ptr null, ptr %new acq_rel acquire
  %linked = extractvalue {ptr, i1} %outcome, 1
  br i1 %linked, label %look, label %late
late:
  call void @free(ptr %new)
  br label %look
failed:
  ret ptr null
}

define internal void @dismiss(ptr %leader) #0 {
entry:
  %team = $get(%leader, Leader.team)
  %none = icmp eq ptr %team, null
  br i1 %none, label %end, label %leaving
leaving:
  $publish(%team, Team.patience, $BETWEEN_CALLS)
  $publish(%team, Team.taken, 0)
  br label %end
end:
  ret void
}

define internal void @piece(ptr %loop, ptr %scratch, i64 %piece, i64 %pieces) #0 {
  %function = $get(%loop, Loop.function)
  %closure = $get(%loop, Loop.closure)
  %units = $get(%loop, Loop.units)
  %before = mul i64 %units, %piece
  %through = add i64 %before, %units
  %start = udiv i64 %before, %pieces
  %stop = udiv i64 %through, %pieces
  call void %function(ptr %closure, ptr %scratch, i64 %start, i64 %stop)
  ret void
}

; Runs one part. If parts are cut into rounds, goes on with what is left of the others.
define internal void @part(ptr %loop, ptr %scratch, i64 %own) #0 {
entry:
  %parts = $get(%loop, Loop.parts)
  %rounds = $get(%loop, Loop.rounds)
  %pieces = mul i64 %parts, %rounds
  %whole = icmp eq i64 %rounds, 1
  br i1 %whole, label %once, label %starting
once:
  call void @piece(ptr %loop, ptr %scratch, i64 %own, i64 %pieces)
  ret void
starting:
  %team = $get(%loop, Loop.team)
  br label %claiming
claiming:
  %part = phi i64 [%own, %starting], [%part, %working], [%other, %moving]
  %seat = $seat(%team, %part)
  %round.p = $field(%seat, Seat.round)
  %round = atomicrmw add ptr %round.p, i64 1 monotonic
  %some = icmp slt i64 %round, %rounds
  br i1 %some, label %working, label %moving
working:
  %first = mul i64 %part, %rounds
  %piece = add i64 %first, %round
  call void @piece(ptr %loop, ptr %scratch, i64 %piece, i64 %pieces)
  br label %claiming
moving:
  %next = add i64 %part, 1
  %other = urem i64 %next, %parts
  %around = icmp eq i64 %other, %own
  br i1 %around, label %end, label %claiming
end:
  ret void
}

define internal void @help(ptr %seat) #0 {
entry:
  %held = alloca [$Scratch x i8], align 8
  $flush_subnormals
  $set(%held, Scratch, memory = ptr null, bytes = i64 0)
  %team = $get(%seat, Seat.team)
  %shunned = $get(%seat, Seat.woken_from)
  call void @leave_core(i64 %shunned)
  $publish(%seat, Seat.helper, $PRESENT)
  br label %idle
idle:
  %since = call i64 @now()
  br label %watching
watching:
  %posted = call i1 @watch(ptr %seat, i64 $POSTED, i64 $HELPER_TURNS)
  br i1 %posted, label %claiming, label %yielding
yielding:
  ; If threads outnumber the cores, one with work to do gets this core.
  call i32 @sched_yield()
  %time = call i64 @now()
  %waited = sub i64 %time, %since
  %patience = $read(%team, Team.patience)
  %patient = icmp slt i64 %waited, %patience
  br i1 %patient, label %watching, label %leaving
leaving:
  ; Either the leader sees the empty seat and sends for a helper, or this one sees the post.
  $publish(%seat, Seat.helper, $ABSENT)
  fence seq_cst
  %missed = call i1 @watch(ptr %seat, i64 $POSTED, i64 0)
  br i1 %missed, label %returning, label %end
returning:
  %back = $swap(%seat, Seat.helper, $ABSENT, $PRESENT)
  br i1 %back, label %claiming, label %end
claiming:
  ; Each line takes long to come from the leader's core, so all are asked for at once.
  %likely = $get(%seat, Seat.loop)
  %closure = $get(%seat, Seat.closure)
  %rest = getelementptr i8, ptr %closure, i64 64
  call void @llvm.prefetch.p0(ptr %likely, i32 0, i32 3, i32 1)
  call void @llvm.prefetch.p0(ptr %closure, i32 0, i32 3, i32 1)
  call void @llvm.prefetch.p0(ptr %rest, i32 0, i32 3, i32 1)
  %claimed = $swap(%seat, Seat.state, $POSTED, $RUNNING)
  br i1 %claimed, label %preparing, label %idle
preparing:
  %loop = $get(%seat, Seat.loop)
  %bytes = $get(%loop, Loop.scratch_bytes)
  %scratch = call ptr @reserve(ptr %held, i64 %bytes)
  %none = icmp eq ptr %scratch, null
  br i1 %none, label %declining, label %working
declining:
  $publish(%seat, Seat.state, $DECLINED)
  br label %idle
working:
  %part = $get(%seat, Seat.part)
  call void @part(ptr %loop, ptr %scratch, i64 %part)
  $publish(%seat, Seat.state, $IDLE)
  br label %idle
end:
  call void @give_back(ptr %held)
  $restore_subnormals
  ret void
}

; How many of %threads a short loop should have. Its leader spends time on waking each
; absent helper, and each one more saves less. A series of loops so gathers them all.
define internal i64 @affordable(ptr %team, i64 %threads, i64 %nanoseconds) #0 {
entry:
  br label %look
look:
  %k = phi i64 [1, %entry], [%next, %going]
  %woken = phi i64 [0, %entry], [%more, %going]
  %seat = $seat(%team, %k)
  %helper = $read(%seat, Seat.helper)
  %empty = icmp eq i64 %helper, $ABSENT
  %one = zext i1 %empty to i64
  %more = add i64 %woken, %one
  %pairs = mul i64 %woken, %more
  %cost = mul i64 %pairs, $SUMMONS
  %dear = icmp sgt i64 %cost, %nanoseconds
  %enough = and i1 %empty, %dear
  br i1 %enough, label %end, label %going
going:
  %next = add i64 %k, 1
  %again = icmp slt i64 %next, %threads
  br i1 %again, label %look, label %end
end:
  %count = phi i64 [%k, %look], [%threads, %going]
  ret i64 %count
}

; Posts a part at each seat but the leader's, and returns how many parts there are. A
; short loop passes over a seat whose helper is still in the pool's queue.
define internal i64 @post(ptr %team, ptr %loop, i64 %threads, i1 %short, i64 %rounds) #0 {
entry:
  br label %counting
counting:
  %k = phi i64 [0, %entry], [%next, %counting]
  %parts = phi i64 [0, %entry], [%more, %counting]
  %seat = $seat(%team, %k)
  %helper = $read(%seat, Seat.helper)
  %queued = icmp eq i64 %helper, $SUMMONED
  %passed = and i1 %queued, %short
  %part = select i1 %passed, i64 0, i64 %parts
  $set(%seat, Seat, given = i64 %part, round = i64 0)
  %added = add i64 %parts, 1
  %more = select i1 %passed, i64 %parts, i64 %added
  %next = add i64 %k, 1
  %again = icmp slt i64 %next, %threads
  br i1 %again, label %counting, label %counted
counted:
  %closure = $get(%loop, Loop.closure)
  $set(%loop, Loop, team = ptr %team, parts = i64 %more, rounds = i64 %rounds)
  br label %choosing
choosing:
  %j = phi i64 [1, %counted], [%following, %chosen]
  %place = $seat(%team, %j)
  %given = $get(%place, Seat.given)
  %unused = icmp eq i64 %given, 0
  br i1 %unused, label %chosen, label %posting
posting:
  $set(%place, Seat, loop = ptr %loop, closure = ptr %closure, part = i64 %given)
  $publish(%place, Seat.state, $POSTED)
  br label %chosen
chosen:
  %following = add i64 %j, 1
  %others = icmp slt i64 %following, %threads
  br i1 %others, label %choosing, label %end
end:
  fence seq_cst
  ret i64 %more
}

; Sends for a helper to each empty seat.
define internal void @summon(ptr %job, ptr %team, i64 %threads, i64 %nanoseconds) #0 {
entry:
  %request = alloca [$ThreadPool_Schedule_Args x i8], align 8
  br label %look
look:
  %k = phi i64 [1, %entry], [%next, %going]
  %woken = phi i1 [false, %entry], [%any, %going]
  %seat = $seat(%team, %k)
  %helper = $read(%seat, Seat.helper)
  %empty = icmp eq i64 %helper, $ABSENT
  br i1 %empty, label %reserving, label %going
reserving:
  %reserved = $swap(%seat, Seat.helper, $ABSENT, $SUMMONED)
  br i1 %reserved, label %scheduling, label %going
scheduling:
  %core = call i64 @core()
  $set(%seat, Seat, team = ptr %team, woken_from = i64 %core)
  %calls = call i1 @calls_host(ptr %job)
  br i1 %calls, label %hiring, label %pooling
hiring:
  %hired = call i1 @hire(ptr %seat)
  br i1 %hired, label %going, label %refused
pooling:
  %api = $get(%job, Job.api)
  %context = $get(%job, Job.context)
  %error = $ask(%request, ThreadPool_Schedule, ctx = ptr %context, task = ptr @help, data = ptr %seat)
  %scheduled = call i1 @succeeded(ptr %api, ptr %error)
  br i1 %scheduled, label %going, label %refused
refused:
  $publish(%seat, Seat.helper, $ABSENT)
  br label %going
going:
  %any = phi i1 [%woken, %look], [%woken, %reserving], [true, %hiring], [true, %pooling], [%woken, %refused]
  %next = add i64 %k, 1
  %again = icmp slt i64 %next, %threads
  br i1 %again, label %look, label %sent
sent:
  %worth = icmp sge i64 %nanoseconds, $MOVING
  %due = and i1 %any, %worth
  br i1 %due, label %yielding, label %end
yielding:
  ; A helper that was woken on this core must run once, so that it can leave.
  call i32 @sched_yield()
  br label %end
end:
  ret void
}

; Runs the parts whose seats are in the given state, and returns how many there were.
define internal i64 @take_back(ptr %team, ptr %loop, ptr %scratch, i64 %threads, i64 %state) #0 {
entry:
  br label %look
look:
  %k = phi i64 [1, %entry], [%next, %going]
  %count = phi i64 [0, %entry], [%total, %going]
  %seat = $seat(%team, %k)
  %found = $read(%seat, Seat.state)
  %left = icmp eq i64 %found, %state
  br i1 %left, label %claiming, label %going
claiming:
  %claimed = $swap(%seat, Seat.state, %state, $IDLE)
  br i1 %claimed, label %working, label %going
working:
  %part = $get(%seat, Seat.part)
  call void @part(ptr %loop, ptr %scratch, i64 %part)
  %more = add i64 %count, 1
  br label %going
going:
  %total = phi i64 [%count, %look], [%count, %claiming], [%more, %working]
  %next = add i64 %k, 1
  %again = icmp slt i64 %next, %threads
  br i1 %again, label %look, label %end
end:
  ret i64 %total
}

; Waits until no helper is running a part. Returns whether one has declined its own.
define internal i1 @await(ptr %job, ptr %team, i64 %threads) #0 {
entry:
  br label %look
look:
  %k = phi i64 [1, %entry], [%next, %going], [%k, %yielding], [%k, %sleeping]
  %tries = phi i64 [0, %entry], [%tries, %going], [%more, %yielding], [%tries, %sleeping]
  %any = phi i1 [false, %entry], [%some, %going], [%any, %yielding], [%any, %sleeping]
  %seat = $seat(%team, %k)
  %first = icmp eq i64 %tries, 0
  %turns = select i1 %first, i64 $LEADER_TURNS, i64 0
  %idle = call i1 @watch(ptr %seat, i64 $IDLE, i64 %turns)
  %declined = call i1 @watch(ptr %seat, i64 $DECLINED, i64 0)
  %ended = or i1 %idle, %declined
  br i1 %ended, label %going, label %waiting
waiting:
  %more = add i64 %tries, 1
  %soon = icmp slt i64 %tries, 2000
  br i1 %soon, label %yielding, label %sleeping
yielding:
  call i32 @sched_yield()
  br label %look
sleeping:
  ; Some orders of the host are for this thread alone.
  call i1 @heed(ptr %job)
  call i32 @usleep(i32 50)
  br label %look
going:
  %some = or i1 %any, %declined
  %next = add i64 %k, 1
  %again = icmp slt i64 %next, %threads
  br i1 %again, label %look, label %end
end:
  ret i1 %some
}

; Keeps count of the time that helpers have saved. Where the system takes their cores
; away in the middle of a part, they cost time instead, and the team rests for a while.
define internal void @settle(ptr %team, i64 %saved, i64 %time) #0 {
entry:
  %before = $get(%team, Team.credit)
  %sum = add i64 %before, %saved
  %credit = call i64 @llvm.smin.i64(i64 %sum, i64 $MOST_CREDIT)
  $set(%team, Team, credit = i64 %credit)
  %failing = icmp slt i64 %credit, -$MOST_DEBT
  br i1 %failing, label %resting, label %end
resting:
  %due = mul i64 %credit, -$REST_RATIO
  %rest = call i64 @llvm.smin.i64(i64 %due, i64 $LONGEST_REST)
  %until = add i64 %time, %rest
  $set(%team, Team, credit = i64 0, rests_until = i64 %until)
  br label %end
end:
  ret void
}

; Calls %function(%closure, scratch, start, stop) on ranges that make up %units, which
; would take one thread about %nanoseconds. Each helper has %bytes of its own scratch.
define internal void @divide(ptr %leader, ptr %function, ptr %closure, ptr %scratch, i64 %bytes, i64 %units, i64 %nanoseconds, i64 %wanted) #0 {
entry:
  %loop = alloca [$Loop x i8], align 64
  %job = $get(%leader, Leader.job)
  %pool = $get(%job, Job.pool)
  %able = call i64 @llvm.smin.i64(i64 %wanted, i64 %pool)
  %useful = call i64 @llvm.smin.i64(i64 %able, i64 %units)
  %several = icmp sgt i64 %useful, 1
  br i1 %several, label %finding, label %alone
finding:
  %held = $get(%leader, Leader.team)
  %first = icmp eq ptr %held, null
  br i1 %first, label %taking, label %found
taking:
  %patience = $get(%leader, Leader.patience)
  %taken = call ptr @take_team(ptr %job, i64 %patience)
  $set(%leader, Leader, team = ptr %taken)
  %none = icmp eq ptr %taken, null
  br i1 %none, label %alone, label %found
found:
  %team = phi ptr [%held, %finding], [%taken, %taking]
  %began = call i64 @now()
  %short = icmp slt i64 %nanoseconds, $LONG
  %until = $get(%team, Team.rests_until)
  %early = icmp slt i64 %began, %until
  %resting = and i1 %short, %early
  br i1 %resting, label %alone, label %weighing
weighing:
  ; A loop that is over before a thread could wake wakes one only as one of a series.
  %tiny = icmp slt i64 %nanoseconds, $WAKING
  %used = $get(%team, Team.used_at)
  %gap = sub i64 %began, %used
  %lone = icmp sgt i64 %gap, $BETWEEN_CALLS
  %second = $seat(%team, 1)
  %helper = $read(%second, Seat.helper)
  %empty = icmp eq i64 %helper, $ABSENT
  %cold = and i1 %lone, %empty
  %futile = and i1 %tiny, %cold
  br i1 %futile, label %noting, label %counting
noting:
  call void %function(ptr %closure, ptr %scratch, i64 0, i64 %units)
  %after = call i64 @now()
  $set(%team, Team, used_at = i64 %after)
  ret void
alone:
  call void %function(ptr %closure, ptr %scratch, i64 0, i64 %units)
  ret void
counting:
  %many = icmp sgt i64 %useful, 2
  %thrifty = and i1 %short, %many
  br i1 %thrifty, label %limiting, label %sharing
limiting:
  %fewer = call i64 @affordable(ptr %team, i64 %useful, i64 %nanoseconds)
  br label %sharing
sharing:
  %threads = phi i64 [%useful, %counting], [%fewer, %limiting]
  %each = udiv i64 %nanoseconds, %threads
  %fitting = udiv i64 %each, $ROUND
  %counted = add i64 %fitting, 1
  %most = udiv i64 %units, %threads
  %possible = call i64 @llvm.smin.i64(i64 %counted, i64 %most)
  %rounds = call i64 @llvm.smin.i64(i64 %possible, i64 $MOST_ROUNDS)
  $set(%loop, Loop, function = ptr %function, closure = ptr %closure)
  $set(%loop, Loop, scratch_bytes = i64 %bytes, units = i64 %units)
  %parts = call i64 @post(ptr %team, ptr %loop, i64 %threads, i1 %short, i64 %rounds)
  call void @summon(ptr %job, ptr %team, i64 %threads, i64 %nanoseconds)
  call void @part(ptr %loop, ptr %scratch, i64 0)
  %worked = call i64 @now()
  %unstarted = call i64 @take_back(ptr %team, ptr %loop, ptr %scratch, i64 %threads, i64 $POSTED)
  %declined = call i1 @await(ptr %job, ptr %team, i64 %threads)
  br i1 %declined, label %retrying, label %finished
retrying:
  call i64 @take_back(ptr %team, ptr %loop, ptr %scratch, i64 %threads, i64 $DECLINED)
  br label %finished
finished:
  %ended = call i64 @now()
  $set(%team, Team, used_at = i64 %ended)
  %own = add i64 %unstarted, 1
  %helped = icmp slt i64 %own, %parts
  %counts = and i1 %short, %helped
  br i1 %counts, label %settling, label %end
settling:
  %one = sub i64 %worked, %began
  %serial = mul i64 %one, %parts
  %spent = sub i64 %ended, %began
  %saved = sub i64 %serial, %spent
  call void @settle(ptr %team, i64 %saved, i64 %ended)
  br label %end
end:
  ret void
}

; As `divide`, for a loop inside a member. The threads that still run members share the
; call's cores, and each part has to be worth its hand-over. Returns whether the job is
; stopped, in which case parts have ended early.
define i1 @parallel_for(ptr %leader, ptr %function, ptr %closure, ptr %scratch, i64 %bytes, i64 %units, i64 %nanoseconds) #0 {
  %job = $get(%leader, Leader.job)
  %cores = $get(%job, Job.cores)
  %working = $read(%job, Job.working)
  %share = udiv i64 %cores, %working
  %worth = udiv i64 %nanoseconds, $PART
  %wanted = call i64 @llvm.smin.i64(i64 %share, i64 %worth)
  call void @divide(ptr %leader, ptr %function, ptr %closure, ptr %scratch, i64 %bytes, i64 %units, i64 %nanoseconds, i64 %wanted)
  %stopped = $read(%job, Job.stopped)
  %early = icmp ne i64 %stopped, 0
  ret i1 %early
}
