"""Writes records as PBS and Grid Engine do, for a job that ran for an hour."""

import json

START, END = 1740816000, 1740819600


def pbs(asked="nodes=1:ppn=2 mem=16gb", hosts="n1/0+n1/1", status=0, kind="E", job="11.head", more=""):
    resources = " ".join(f"Resource_List.{each}" for each in asked.split())
    return (
        f"03/01/2025 09:00:00;{kind};{job};user=ann group=lab jobname=fit queue=work ctime={START - 60} start={START} "
        f"exec_host={hosts} {resources} {more} end={END} Exit_status={status} resources_used.cput=00:50:00 "
        "resources_used.mem=2097152kb resources_used.walltime=01:00:00\n"
    )


def sge(category="-l h_rt=7200,h_vmem=16G", *, pe="NONE:1", ends="0:0", host="n1", task="NONE", rss=2, vmem=3, tail=""):
    """`pe` is the parallel environment and the slots, `ends` is failed and exit_status, and sizes are in GiB."""
    return (
        f"all.q:{host}:lab:ann:fit:31:sge:0:{START - 60}:{START}:{END}:{ends}:3600:2990.0:10.0:{rss << 20}.000000:"
        f"{'0:' * 14}NONE:defaultdepartment:{pe}:0:3000.0:5000.0:0.1:{category}:0.0:"
        f"{task}:{vmem << 30}.000000:0:0{tail}\n"
    )


def qacct(rss="2097152", vmem="3.000G", dates=("Sat Mar  1 08:00:00 2025", "Sat Mar  1 09:00:00 2025"), unit=""):
    fields = {
        **{"qname": "all.q", "hostname": "n1", "owner": "ann", "project": "NONE", "jobname": "fit", "jobnumber": 31},
        **{"taskid": "undefined", "qsub_time": dates[0], "start_time": dates[0], "end_time": dates[1]},
        **{"granted_pe": "NONE", "slots": 1, "failed": 0, "exit_status": 0, "ru_wallclock": f"3600{unit}"},
        **{"ru_utime": f"2990.000{unit}", "ru_stime": f"10.000{unit}", "ru_maxrss": rss, "cpu": f"3000.000{unit}"},
        **{"maxvmem": vmem, "category": "-l h_rt=7200,h_vmem=16G"},
    }
    return "=" * 62 + "\n" + "".join(f"{name:13}{value!s:20}\n" for name, value in fields.items())


def sge_json():
    usage = {
        "rusage": {"ru_wallclock": 3600, "ru_utime": 2990.0, "ru_stime": 10.0, "ru_maxrss": 5},
        "eusage": {"cpu": 3000.0, "maxvmem": float(3 << 30), "maxrss": float(2 << 30)},
    }
    times = {"submission_time": START * 10**6, "start_time": START * 10**6, "end_time": END * 10**6}
    names = {"owner": "ann", "qname": "all.q", "job_name": "fit", "category": "-l h_rt=7200,h_vmem=16G"}
    return json.dumps({"job_number": 31, **times, **names, "slots": 1, "exit_status": 0, "usage": usage}) + "\n"
