<?xml version="1.0" encoding="utf-8"?>
<testsuites name="notebook-harness 0001_2026-12-31" tests="3" failures="1" errors="0" skipped="0">
  <testsuite name="sin" timestamp="2026-12-31T16:36:35+00:00" tests="1" failures="0" errors="0" skipped="0">
    <properties>
      <property name="seed" value="1" />
    </properties>
    <testcase classname="sin" name="purity" time="0.018" />
  </testsuite>
  <testsuite name="overwrites" timestamp="2026-12-31T16:36:35+00:00" tests="1" failures="1" errors="0" skipped="0">
    <properties>
      <property name="seed" value="1" />
    </properties>
    <testcase classname="overwrites" name="purity" time="0.02">
      <failure type="failed" message="forward overwrites input 0">forward overwrites input 0
  at [0, 0]: got -0.027417779, before the call it was -1.02741778 (allowed error 0)
  If that is by design, list it in overwrites=.
  smallest failing case: batch=2 float32 normal (11 cases fail)
  rerun: notebook-harness check layers.py:overwrites --checks purity --case batch=2,float32,normal --seed 1</failure>
    </testcase>
  </testsuite>
  <testsuite name="slow" timestamp="2026-12-31T16:36:35+00:00" tests="1" failures="0" errors="0" skipped="0">
    <properties>
      <property name="seed" value="1" />
    </properties>
    <testcase classname="slow" name="purity" time="0.019" />
  </testsuite>
</testsuites>
