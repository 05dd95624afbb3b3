"""What no result and no error needs is removed."""

from support.ir import assert_becomes, assert_unchanged

from shardwise._compiler.passes import remove_dead_code


def test_a_carry_that_only_feeds_itself_goes():
    assert_becomes(
        [remove_dead_code],
        """
        members with m: i32
          x: i32[9] = read[0] m
          sum: i32, y: i32[9] = for[9] 0, x with i: i32, s: i32, a: i32[9]
            t: i32 = add s, i
            b: i32[9] = store a, i, i
            yield t, b
          write[0] m, y
        """,
        """
        members with m: i32
          x: i32[9] = read[0] m
          y: i32[9] = for[9] x with i: i32, a: i32[9]
            b: i32[9] = store a, i, i
            yield b
          write[0] m, y
        """,
    )


def test_a_branch_keeps_its_error_and_loses_its_unread_result():
    assert_becomes(
        [remove_dead_code],
        """
        members with m: i32
          late: bool = lt 5, m
          unread: i32 = if late
            fail[0] true, m
            n: i32 = neg m
            yield n
          else
            yield m
        """,
        """
        members with m: i32
          late: bool = lt 5, m
          if late
            fail[0] true, m
        """,
    )


def test_a_carry_that_only_ends_its_loop_stays():
    assert_unchanged(
        [remove_dead_code],
        """
        members with m: i32
          x: i32[1] = read[0] m
          last: i32, y: i32[1] = while true, m, x with n: i32, a: i32[1]
            less: i32 = sub n, 1
            go: bool = lt 0, less
            b: i32[1] = store a, 0, 7
            yield go, less, b
          write[0] m, y
        """,
    )
